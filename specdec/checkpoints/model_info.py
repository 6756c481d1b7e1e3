"""What a checkpoint says about text: its tokenizer, where answers end, and how to sample."""

import dataclasses
from pathlib import Path
from typing import Any

from specdec.checkpoints.families.multimodal import text_config
from specdec.checkpoints.hub import CONFIG, GENERATION_CONFIG
from specdec.contracts import ModelInfo, Processor, Sampling
from specdec.errors import SpecdecError
from specdec.io.files import damaged, read_json
from specdec.processors.penalties import MinTokens, Penalties
from specdec.text.tokenizer import Tokenizer

# Each setting with the value at which it does nothing.
_FILTERS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
_OF_PROCESSORS = {"presence_penalty": 0, "frequency_penalty": 0, "min_new_tokens": 0}
_UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "min_length": 0,
    "top_h": None,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "exponential_decay_length_penalty": None,
    "bad_words_ids": [],
    "sequence_bias": [],
}


def read_info(name: str, folder: Path, vocab_size: int, adapter: Path | None = None) -> ModelInfo:
    """The files of an `adapter` come before those of its base model in `folder`."""

    def holding(file: str) -> Path:
        return adapter if adapter and (adapter / file).exists() else folder

    tokenizer = Tokenizer.from_folder(holding("tokenizer.json"))
    generation = holding(GENERATION_CONFIG) / GENERATION_CONFIG
    ends, settings = _configured_eos(generation, folder / CONFIG), read_json(generation)
    config = read_json(folder / CONFIG)
    return make_info(name, str(folder.absolute()), tokenizer, ends, settings, vocab_size, config)


def info_of_config(name: str, config: dict[str, Any], vocab_size: int) -> ModelInfo:
    """For a model without files."""
    ends = _eos_ids(config, Path(CONFIG)) or []
    return make_info(name, None, None, ends, {}, vocab_size, config)


def make_info(
    name: str,
    folder: str | None,
    tokenizer: Tokenizer | None,
    configured_eos: list[int],
    generation_config: dict[str, Any],
    vocab_size: int,
    config: dict[str, Any],
) -> ModelInfo:
    # Many tuned checkpoints keep their base model's configs, which lack the end of a turn.
    ends = [*configured_eos, *((tokenizer.turn_end, tokenizer.eos_id) if tokenizer else ())]
    eos_ids = tuple(i for i in dict.fromkeys(ends) if i is not None and 0 <= i < vocab_size)
    return ModelInfo(
        name, tokenizer, eos_ids, folder, _sampling_settings(generation_config) or None, config
    )


def checkpoint_settings(info: ModelInfo) -> tuple[Sampling, list[Processor]]:
    """The checkpoint's own settings. They are checked only now, so that any checkpoint loads."""
    if not (settings := info.sampling):
        raise SpecdecError(
            f"{info.name} has no sampling settings in a {GENERATION_CONFIG}. Set them yourself, or "
            "decode greedily."
        )
    names = {field.name for field in dataclasses.fields(Sampling)}
    if others := settings.keys() - names - _OF_PROCESSORS.keys():
        raise _refused(info, others, "specdec lacks")
    presence, frequency, least = (settings.get(name, 0) for name in _OF_PROCESSORS)
    try:
        processors: list[Processor] = [Penalties(presence, frequency)] * bool(presence or frequency)
        processors += [MinTokens(least)] * bool(least)
        return Sampling(**{name: settings[name] for name in names & settings.keys()}), processors
    except SpecdecError as error:
        raise SpecdecError(f"Cannot use the {GENERATION_CONFIG} of {info.name}: {error}") from None


def checkpoint_sampling(info: ModelInfo) -> Sampling:
    """The same, for a caller that runs no processors."""
    sampling, processors = checkpoint_settings(info)
    if processors:
        raise _refused(info, _OF_PROCESSORS.keys() & {*(info.sampling or ())}, "cannot apply here")
    return sampling


def _refused(info: ModelInfo, names: set[str], why: str) -> SpecdecError:
    own = ", ".join(f"{name}={value!r:.20}" for name, value in (info.sampling or {}).items())
    return SpecdecError(
        f"The {GENERATION_CONFIG} of {info.name} sets {' and '.join(sorted(names))}, which {why}. "
        f'In place of "checkpoint", give the settings that you want of {own}.'
    )


def _configured_eos(*paths: Path) -> list[int]:
    found = (_eos_ids(read_json(path), path) for path in paths)
    return next((ids for ids in found if ids is not None), [])


def _eos_ids(config: dict[str, Any], path: Path) -> list[int] | None:
    if (entry := text_config(config).get("eos_token_id")) is None:
        return None
    ids = entry if isinstance(entry, list) else [entry]
    if any(type(token) is not int for token in ids):
        raise damaged(path, f"eos_token_id must be an id or a list of ids, not {entry!r}")
    return ids


def _sampling_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that differ from greedy decoding."""

    def changed(defaults: dict[str, Any]) -> dict[str, Any]:
        return {k: config[k] for k, usual in defaults.items() if config.get(k) not in (None, usual)}

    filters, others = (
        changed(_FILTERS),
        changed({"repetition_penalty": 1} | _OF_PROCESSORS | _UNSUPPORTED),
    )
    if filters.get("top_k") == -1:  # How vLLM turns it off.
        del filters["top_k"]
    return {"temperature": 1.0} | filters | others if config.get("do_sample", filters) else others
