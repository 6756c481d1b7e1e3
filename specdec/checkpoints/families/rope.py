"""Reads rotary settings, in the layouts of transformers 4 and 5."""

import dataclasses
import math

from specdec.checkpoints.families.fields import Fields
from specdec.errors import SpecdecError, check_number
from specdec.models.long_context import DynamicRope, LongRope
from specdec.models.rotary import DividedRope, Llama3Stretch, Rope, Stretch, YarnStretch

_ORIGINAL = "original_max_position_embeddings"
_LONGEST_CONTEXT = 2**30
# transformers reads each of these only for some kinds of scaling, or never.
_KNOWN = f"""{_ORIGINAL} low_freq_factor high_freq_factor beta_fast beta_slow truncate mscale
mscale_all_dim attention_factor attn_factor extrapolation_factor short_factor long_factor finetuned
"""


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
    if theta <= 1:
        raise SpecdecError(f"rope_theta must be above 1, not {theta}.")
    key = "rope_type" if section.get("rope_type") else "type"
    rope = section.choice(key, _KINDS, "default")(Rope(theta, share), fields, section)
    fields.ignore(_ORIGINAL)
    section.ignore("type", *_KNOWN.split())
    if section.get(key):  # A factor of no kind is probably a mistake.
        section.ignore("factor")
    section.refuse_unread(all_matter=True)
    return rope


def read_context(fields: Fields, default: int) -> int:
    """`max_position_embeddings`, or the longer context that rope scaling gives."""
    declared, section = fields.size("max_position_embeddings", default), rope_section(fields)
    if section.get("full_attention"):
        section = section.section("full_attention")
    kind = section.get("rope_type") or section.get("type")
    if kind in (None, "default", "proportional"):
        return declared
    original = fields.size(_ORIGINAL, section.size(_ORIGINAL, declared))
    # Llama 3.2 was trained on less than its factor would allow, and says so.
    if kind == "llama3" and declared > original:
        return declared
    stretched = (declared if kind == "dynamic" else original) * section.number("factor", 1)
    return max(declared, int(min(stretched, _LONGEST_CONTEXT)))


def _original_context(fields: Fields, section: Fields) -> int:
    default = section.size(_ORIGINAL, fields.get(_ORIGINAL, fields.get("max_position_embeddings")))
    return fields.size(_ORIGINAL, default)


def _factor(fields: Fields, section: Fields) -> float:
    """As given, or else as the two contexts imply."""
    if section.get("factor") is not None:
        return section.number("factor")
    return fields.size("max_position_embeddings") / _original_context(fields, section)


def _linear(rope: Rope, fields: Fields, section: Fields) -> Rope:
    return dataclasses.replace(rope, stretch=Stretch(section.number("factor")))


def _llama3(rope: Rope, fields: Fields, section: Fields) -> Rope:
    slow, fast = section.number("low_freq_factor"), section.number("high_freq_factor")
    if fast <= slow:
        raise section.unsupported("high_freq_factor", "above low_freq_factor")
    stretch = Llama3Stretch(
        section.number("factor"), _original_context(fields, section), slow, fast
    )
    return dataclasses.replace(rope, stretch=stretch)


def _yarn(rope: Rope, fields: Fields, section: Fields) -> Rope:
    factor = _factor(fields, section)
    slow, fast = section.number("beta_slow", 1), section.number("beta_fast", 32)
    context, truncate = _original_context(fields, section), section.flag("truncate", True)
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if section.get("mscale") and section.get("mscale_all_dim"):
        amplitude = 1 + growth * section.number("mscale")
        amplitude /= 1 + growth * section.number("mscale_all_dim")
    stretch = YarnStretch(factor, context, slow, fast, truncate)
    return Rope(rope.theta, rope.fraction, stretch, section.number("attention_factor", amplitude))


def _dynamic(rope: Rope, fields: Fields, section: Fields) -> Rope:
    context, factor = fields.size("max_position_embeddings"), section.number("factor")
    return DynamicRope(rope.theta, rope.fraction, original_context=context, factor=factor)


def _longrope(rope: Rope, fields: Fields, section: Fields) -> Rope:
    width, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    pairs = rope.dims(fields.size("head_dim", width // heads)) // 2

    def divisors(name: str) -> tuple[float, ...]:
        values = section.get(name)
        if not isinstance(values, list) or len(values) != pairs:
            raise section.unsupported(name, f"a list of {pairs} numbers")
        for value in values:
            check_number(f"An entry of {name}", value, 1e-30)
        return tuple(map(float, values))

    context = _original_context(fields, section)
    amplitude = math.sqrt(1 + math.log(max(_factor(fields, section), 1), max(context, 2)))
    plain = rope.theta, rope.fraction, None, section.number("attention_factor", amplitude)
    short, long = divisors("short_factor"), divisors("long_factor")
    if short == long:  # Then nothing changes at the end of the original context.
        return DividedRope(*plain, divisors=short)
    return LongRope(*plain, original_context=context, short_factors=short, long_factors=long)


_KINDS = {
    "default": lambda rope, fields, section: rope,
    "linear": _linear,
    "dynamic": _dynamic,
    "longrope": _longrope,
    "su": _longrope,  # Its first name.
    "llama3": _llama3,
    "yarn": _yarn,
}
