from specdec.cli.main import run

run()
