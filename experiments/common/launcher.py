"""The command line of a launcher: `--quick`, `--config`, `--out` and `--parts`."""

import gc
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from absl import app, flags, logging
from ml_collections import ConfigDict, config_flags

import specdec
from common import scripted_model, tiny_encoders, tiny_model
from common.experiment import QUICK_LABEL, Experiment

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
QUICK_PROMPTS = str(tiny_model.PROMPTS)
TINY, TINY_BYTES = "<tiny>", "<tiny bytes>"
_TINY_MODELS = {
    TINY: ("quick-random-llama", tiny_model.write_words),
    TINY_BYTES: ("quick-random-bytes", tiny_model.write_bytes),
    "<tiny scripted>": ("quick-scripted", scripted_model.write),
    "<tiny t5>": ("quick-random-t5", tiny_encoders.write_t5),
    "<tiny whisper>": ("quick-random-whisper", tiny_encoders.write_whisper),
}
"""In quick settings, each of these names stands for a tiny checkpoint."""


def launch(
    main: Callable[[Experiment], None],
    *,
    config: str | None = None,
    out: str | None = None,
    quick: Mapping[str, Any] | None = None,
    required: Iterable[str] = (),
    cache_compilations: bool = True,
) -> None:
    """Parses the command line and calls `main`.

    Args:
        main: Runs the experiment.
        config: The default of `--config`, a file in configs/. Its entry `quick` holds the
            settings that `--quick` changes.
        out: The default of `--out`, inside results/, or inside results/quick/ with `--quick`.
            A launcher that only prints has none.
        quick: The defaults that `--quick` gives to the launcher's own flags.
        required: The flags that a full run needs.
        cache_compilations: Whether compiled programs are kept on disk.
    """
    _listed(flags.DEFINE_bool("quick", False, "Use tiny sizes, only to check that the code runs."))
    if config:
        description = "The settings. Change one with --config.NAME=VALUE."
        _listed(config_flags.DEFINE_config_file("config", str(CONFIGS / config), description))
    if out:
        description = f"Where results go. Finished work is read back. Quick: results/quick/{out}."
        _listed(flags.DEFINE_string("out", f"results/{out}", description))

    def run(argv: list[str]) -> None:
        if argv[1:]:
            raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
        logging.set_verbosity(logging.WARNING)
        if cache_compilations:
            specdec.cache_compilations()
        given = flags.FLAGS
        try:
            if given.quick:
                print(QUICK_LABEL, end="\n\n", flush=True)
                gc.set_threshold(20_000, 20, 20)  # Tracing makes many objects.
                apart = {"out": f"results/quick/{out}"} if out else {}
                for name, value in (apart | dict(quick or {})).items():
                    given.set_default(name, _with_tiny_model(value))
                if config:
                    _shrink(given["config"])
            for name in required:
                if not given[name].value:
                    raise app.UsageError(f"Pass --{name}, or try --quick.")
            settings = given.config if config else ConfigDict()
            main(Experiment(settings, Path(given.out if out else "").expanduser(), given.quick))
        except specdec.SpecdecError as error:
            sys.exit(str(error))

    app.run(run)


def define_parts(names: Iterable[str]) -> flags.FlagHolder:
    """Defines `--parts`, which chooses among the launcher's measurements."""
    known = list(names)
    parts = _listed(flags.DEFINE_list("parts", known, "The measurements to run."))
    message = f"Choose from {', '.join(known)}."
    flags.register_validator(parts, lambda chosen: set(chosen) <= set(known), message)
    return parts


def _listed(holder: flags.FlagHolder) -> flags.FlagHolder:
    """`--help` lists only the flags that absl counts as the main script's."""
    flags.FLAGS.register_key_flag_for_module(sys.argv[0], flags.FLAGS[holder.name])
    return holder


def _shrink(flag: Any) -> None:
    """Applies the config's quick settings, except where the command line gives a value."""
    config = flag.value
    if "quick" not in config:
        raise app.UsageError("--quick needs a config that has an entry `quick`.")
    config.update(_with_tiny_model(config.quick.to_dict()))
    config.update_from_flattened_dict(flag.override_values)


def _with_tiny_model(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tiny_model(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_with_tiny_model, value))
    return str(tiny_model.stored(*_TINY_MODELS[value])) if value in _TINY_MODELS else value
