"""Which entries of a KV cache each token of a tree sees, and how far back they lie."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specdec.ops.cache import Layout
from specdec.ops.rows import pick

Lineage = Bool[Array, "B S S"] | None
"""A chain needs none."""

FAR = 1
"""The kind of an entry that a token sees. One that is near, `d` positions back, is `2 + d`."""


def lineage_of(parents: Int[Array, "B S"]) -> Bool[Array, "B S S"]:
    """Whether the second slot is the first or one of its ancestors, by repeated squaring."""
    slots = parents.shape[1]
    lineage = jnp.eye(slots, dtype=bool) | (parents[:, :, None] == jnp.arange(slots))
    for _ in range((slots - 1).bit_length()):
        lineage = _follow(lineage, lineage)
    return lineage


def visible(
    entries: Int[Array, "#B C"], layout: Layout, lineage: Lineage, window: int | None
) -> Bool[Array, "B T C"]:
    """Which of the cache's `entries` each token sees."""
    steps = jnp.arange(layout.positions.shape[1])
    last = layout.start[:, None] + (steps if layout.is_causal else layout.count[:, None] - 1)
    slot = entries - layout.length[:, None]
    if lineage is None:
        seen = slot[:, None] <= last[:, :, None]
    else:
        lies_at = jnp.arange(lineage.shape[1])[:, None] == slot[:, None]
        seen = (slot < 0)[:, None] | _follow(pick(lineage, last), lies_at)
    if window is not None:
        own = (layout.positions - layout.length[:, None]) * (not layout.shares_window)
        seen &= own[:, :, None] - depths(entries, layout, lineage)[:, None] < window
    return seen & (steps < layout.count[:, None])[:, :, None]


def depths(entries: Int[Array, "#B C"], layout: Layout, lineage: Lineage) -> Int[Array, "B C"]:
    """Each entry's position, less the committed length."""
    slot = entries - layout.length[:, None]
    return slot if lineage is None else jnp.where(slot < 0, slot, pick(lineage.sum(-1) - 1, slot))


def kinds(
    entries: Int[Array, "#B C"], layout: Layout, lineage: Lineage, window: int | None, near: int
) -> Int[Array, "B T C"]:
    """0 for an entry that is not seen, and else its kind. The last `near` positions are near."""
    seen = visible(entries, layout, lineage, window)
    if not near:
        return seen * FAR
    own, depth = layout.positions - layout.length[:, None], depths(entries, layout, lineage)
    back = own[:, :, None] - depth[:, None]
    is_near = (back >= 0) & (back < near) & (depth > -near)[:, None]
    return seen * jnp.where(is_near, 2 + back, FAR)


def _follow(first: Bool[Array, "B I J"], second: Bool[Array, "B J K"]) -> Bool[Array, "B I K"]:
    """Composes two relations. Accelerators multiply much faster than they gather."""
    return first.astype(jnp.float32) @ second.astype(jnp.float32) > 0
