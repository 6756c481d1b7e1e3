"""Costs from a device's data sheet, for models whose text a timing could change.

With 16 bits, a pass of another shape can round a near tie the other way. These estimates follow
from the shapes and the kind of device alone, so they choose the same drafter in every run.
"""

from typing import Any

import jax
import numpy as np

from specdec import ops
from specdec.contracts import Model
from specdec.drafters.adaptive.costs import Costs
from specdec.drafters.adaptive.pass_times import roofline_curve
from specdec.drafters.draft_block import DraftBlock
from specdec.models.devices import device_facts
from specdec.models.heads import DraftHead
from specdec.models.traffic import bytes_read, transformers_in
from specdec.pytrees import tree_bytes

_NARROW = ("bfloat16", "float16")


def rounds_by_shape(target: Model) -> bool:
    """Whether it multiplies in 16 bits on XLA."""
    parts = jax.tree.leaves(target, is_leaf=lambda x: isinstance(x, ops.Quantized))
    types = {str(getattr(x, "dtype", "")) for x in (*parts, *transformers_in(target))}
    return not target.skips_dead_tokens and not types.isdisjoint(_NARROW)


def estimated_costs(target: Model, draft: Model | None, batch: int) -> Costs:
    """What `Costs.measure` would find if the device kept to its roofline."""
    widths = _pass(target, batch * np.arange(1, device_facts().ridge + 1))
    step = 0.0 if draft is None else _pass(draft, batch)
    return Costs(widths / widths[0], step / widths[0], batch)


def estimated_drafting(target: Model, drafter: Any, batch: int) -> float:
    """A round of a head's drafter, in plain steps."""
    head = drafter.heads
    own = {name: arrays for name, arrays in head.params.items() if name != "embedding"}
    lenders = [] if "head" in own else transformers_in(target)
    borrowed = [part.params[part.config.output_table] for part in lenders]
    layers = head.config.layers if isinstance(head, DraftHead) else 1
    # Medusa's heads, like a block, give every depth at once.
    at_once = isinstance(drafter, DraftBlock) or drafter.kind == "medusa"
    passes, tokens = (1, drafter.depth) if at_once else (drafter.depth, drafter.beam)
    size = tree_bytes((own, borrowed))
    return float(passes * _time(size, size, layers, batch * tokens) / _pass(target, batch))


def _pass(model: Model, tokens: Any) -> Any:
    if not (parts := transformers_in(model)):
        size = max(sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(model)), 1)
        return _time(size, size, 0, tokens)
    layers = sum(part.config.layers for part in parts)
    return _time(bytes_read(model, tokens), bytes_read(model, 1), layers, tokens)


def _time(read: Any, applied: Any, layers: int, tokens: Any) -> Any:
    """As the bytes that could be read meanwhile. Each token is multiplied by `applied` bytes."""
    facts = device_facts()
    return layers * facts.launch_bytes + roofline_curve([read, applied / facts.ridge, 0], tokens)
