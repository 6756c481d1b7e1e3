"""specdec index --target=NAME --out=FILE TEXT_FILE...

Builds a suffix array over your text, for `specdec generate --method=corpus --index=FILE`.
"""

from absl import flags

from specdec.checkpoints.loading import load
from specdec.cli import options
from specdec.drafters import CorpusIndex
from specdec.errors import SpecdecError

TAKES_ARGUMENTS = True


def define(values: flags.FlagValues) -> None:
    options.define(values, "text", "target", "The model whose tokenizer is used.")
    options.define(values, "text", "out", "The file to write.")
    options.define(
        values, "text", "field", "The key or column with the text, in JSON, CSV or Parquet."
    )
    options.define(values, "text", "encoding", options.ENCODING_HELP)


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    target, out = values["target"].value, values["out"].value
    if not (target and out and arguments):
        raise SpecdecError("Usage: specdec index --target=NAME --out=FILE TEXT_FILE...")
    CorpusIndex.check_destination(out)
    field, encoding = values["field"].value, values["encoding"].value
    CorpusIndex.from_files(arguments, load(target), field, encoding).save(out)
    options.note(f"Wrote {out}.")
