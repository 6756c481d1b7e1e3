"""Reads rotary settings, in the layouts of transformers 4 and 5."""

import math

from specdec.errors import SpecdecError
from specdec.io.families.fields import Fields
from specdec.models.rotary import Llama3Stretch, Rope, Stretch, YarnStretch


def rope_section(fields: Fields) -> Fields:
    """As in transformers, `rope_scaling` wins if a config has both spellings."""
    fields.ignore("rope_parameters")
    return fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")


def read_rope(fields: Fields, section: Fields, theta: float, fraction: float | None = None) -> Rope:
    """`theta` and `fraction` hold unless `section` has its own. No `fraction` means whole heads."""
    theta = section.number("rope_theta", theta)
    share = fields.number("partial_rotary_factor", fraction or 1.0)
    share = section.number("partial_rotary_factor", share)
    if fraction is None and share != 1:
        where = section if section.get("partial_rotary_factor") else fields
        raise where.unsupported("partial_rotary_factor", "1 for this architecture")
    section.ignore("type")
    key = "rope_type" if section.get("rope_type") else "type"
    stretch, amplitude = section.choice(key, _STRETCHES, "default")(fields, section)
    section.refuse_unread(all_matter=True)
    if theta <= 1:
        raise SpecdecError(f"rope_theta must be above 1, not {theta}.")
    return Rope(theta, share, stretch, amplitude)


def _original_context(fields: Fields, section: Fields) -> int:
    name = "original_max_position_embeddings"
    return fields.size(name, section.size(name, fields.get("max_position_embeddings")))


def _llama3(fields: Fields, section: Fields) -> tuple[Stretch, float]:
    slow, fast = section.number("low_freq_factor"), section.number("high_freq_factor")
    if fast <= slow:
        raise section.unsupported("high_freq_factor", "above low_freq_factor")
    context = _original_context(fields, section)
    return Llama3Stretch(section.number("factor"), context, slow, fast), 1.0


def _yarn(fields: Fields, section: Fields) -> tuple[Stretch, float]:
    factor = section.number("factor")
    slow, fast = section.number("beta_slow", 1), section.number("beta_fast", 32)
    context, truncate = _original_context(fields, section), section.flag("truncate", True)
    amplitude = section.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    section.ignore("finetuned")
    return YarnStretch(factor, context, slow, fast, truncate), amplitude


_STRETCHES = {
    "default": lambda fields, section: (None, 1.0),
    "linear": lambda fields, section: (Stretch(section.number("factor")), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
