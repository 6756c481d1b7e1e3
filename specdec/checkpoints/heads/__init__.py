"""The published kinds of head. Each has a file that reads its configs and names its tensors."""

import re
from typing import Any

from specdec.checkpoints.blueprint import explained, quantized_elsewhere
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.heads import assistant, block, eagle3
from specdec.checkpoints.heads.blueprint import (
    HeadBlueprint,
    HeadFormat,
    architecture,
    read_signature,
)
from specdec.errors import SpecdecError

FORMATS: tuple[HeadFormat, ...] = (block.FORMAT, eagle3.FORMAT, assistant.FORMAT)

_HEAD_CLASS = re.compile(r"Eagle(?!.*Conditional)|DraftModel|DFlash|DSpark|Speculator|Medusa")


class NotAModelError(SpecdecError):
    """A head was given where a model belongs."""


def find_format(config: dict[str, Any]) -> HeadFormat | None:
    """The kind of head that a config.json describes, or None for a model.

    Raises for a head of a kind that is not supported.
    """
    for each in FORMATS:
        if each.recognises(config):
            return each
    kind = config.get("speculators_model_type")
    if kind or _HEAD_CLASS.search(architecture(config)) or "medusa_num_heads" in config:
        raise SpecdecError(
            f"It is a draft head of the kind {kind or architecture(config) or 'medusa'!r:.60}, "
            f"which is not supported. Use {', '.join(each.title for each in FORMATS)}, or a draft "
            "model."
        )
    return None


def refuse_head(name: str, config: dict[str, Any]) -> None:
    """Raises if the checkpoint `name`, which was asked for as a model, is a head."""
    with explained(f"Cannot load {name}."):
        found = find_format(config)
    if found:
        raise NotAModelError(
            f"{name} is {found.title}, not a model. Load the model that it was made for, and then "
            "call specdec.drafters.load(name, target). The command's option for that is --draft."
        )


def read_head(config: dict[str, Any], target_layers: int | None) -> HeadBlueprint:
    """The head that the content of config.json describes, for a target of that depth."""
    if (found := find_format(config)) is None:
        raise SpecdecError("It describes a model, not a head.")
    fields = Fields(config)
    if fields.get("quantization_config"):
        raise quantized_elsewhere("it has a quantization_config")
    fields.ignore("speculators_model_type")
    return found.read(fields, target_layers).with_head(trained_for=read_signature(fields))
