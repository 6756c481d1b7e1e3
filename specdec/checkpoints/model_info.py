"""What a checkpoint says about text: its tokenizer, where answers end, and how to sample."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

from specdec.checkpoints.families.multimodal import text_config
from specdec.checkpoints.hub import CONFIG, GENERATION_CONFIG
from specdec.contracts import ModelInfo, Sampling
from specdec.errors import SpecdecError
from specdec.io.files import damaged, read_json
from specdec.text.tokenizer import Tokenizer

# Each setting with the value at which it does nothing.
_FILTERS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
_UNSUPPORTED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


def read_info(name: str, folder: Path, vocab_size: int, adapter: Path | None = None) -> ModelInfo:
    """The files of an `adapter` come before those of its base model in `folder`."""

    def holding(file: str) -> Path:
        return adapter if adapter and (adapter / file).exists() else folder

    tokenizer = Tokenizer.from_folder(holding("tokenizer.json"))
    generation = holding(GENERATION_CONFIG) / GENERATION_CONFIG
    # Many tuned checkpoints keep their base model's configs, which lack the end of a turn.
    ends = [
        *_configured_eos(generation, folder / CONFIG),
        *((tokenizer.turn_end, tokenizer.eos_id) if tokenizer else ()),
    ]
    eos_ids = tuple(i for i in dict.fromkeys(ends) if i is not None and 0 <= i < vocab_size)
    sampling = _sampling_settings(read_json(generation))
    return ModelInfo(name, tokenizer, eos_ids, str(folder.absolute()), sampling or None)


def checkpoint_sampling(info: ModelInfo) -> Sampling:
    """The checkpoint's own settings. They are checked only now, so that any checkpoint loads."""
    if not info.sampling:
        raise SpecdecError(
            f"{info.name} has no sampling settings in a {GENERATION_CONFIG}. Set them yourself, or "
            "decode greedily."
        )
    names = {field.name for field in dataclasses.fields(Sampling)}
    if others := sorted(info.sampling.keys() - names):
        warnings.warn(
            f"{info.name} sets {' and '.join(others)}, which specdec lacks.", stacklevel=2
        )
    try:
        return Sampling(**{name: value for name, value in info.sampling.items() if name in names})
    except SpecdecError as error:
        raise SpecdecError(f"Cannot use the {GENERATION_CONFIG} of {info.name}: {error}") from None


def _configured_eos(*paths: Path) -> list[int]:
    for path in paths:
        entry = text_config(read_json(path)).get("eos_token_id")
        if entry is not None:
            ids = entry if isinstance(entry, list) else [entry]
            if any(type(token) is not int for token in ids):
                raise damaged(path, f"eos_token_id must be an id or a list of ids, not {entry!r}")
            return ids
    return []


def _sampling_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that differ from greedy decoding."""

    def changed(defaults: dict[str, int]) -> dict[str, Any]:
        return {k: config[k] for k, usual in defaults.items() if config.get(k) not in (None, usual)}

    filters, others = changed(_FILTERS), changed({"repetition_penalty": 1} | _UNSUPPORTED)
    if filters.get("top_k") == -1:  # How vLLM turns it off.
        del filters["top_k"]
    return {"temperature": 1.0} | filters | others if config.get("do_sample", filters) else others
