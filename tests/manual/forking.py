"""Runs a script in a process of its own, forked from one that has done the slow imports."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

# None of these starts a JAX backend, whose threads would not survive a fork.
_IMPORTED = [
    "matplotlib.figure",
    "scipy.stats",
    "specdec.analysis.probe_plots",
    "specdec.cli.train",
    "specdec.training",
]


def run_script(script, *flags):
    """Like `subprocess.run` of `python script flags`, with one CPU device."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED)
    command = [str(script), *flags]
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=_as_main, args=(command, dict(os.environ), folder))
        process.start()
        process.join()
        streams = (Path(folder, name).read_text("utf-8") for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(command, process.exitcode, *streams)


def _as_main(command, variables, folder):
    import jax

    os.environ.clear()
    os.environ.update(variables, JAX_NUM_CPU_DEVICES="1")
    jax.config.update("jax_num_cpu_devices", 1)
    tempfile.tempdir = folder  # A forked process does not clean up at its exit.
    for number, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), number)
    sys.argv = command
    sys.path.insert(0, os.path.dirname(command[0]))
    runpy.run_path(command[0], run_name="__main__")
