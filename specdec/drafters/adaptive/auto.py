"""Choosing the drafter from what passes cost."""

import dataclasses
import warnings

import jax.numpy as jnp
import numpy as np

from specdec.checkpoints.drafts import load_draft
from specdec.checkpoints.heads.mtp import has_builtin_head
from specdec.contracts import Drafter, Model
from specdec.decoding.decode import check_plugin
from specdec.decoding.rounds import Plain
from specdec.drafters.adaptive.costs import MAX_TOKEN_COST, Costs
from specdec.drafters.adaptive.estimates import (
    estimated_costs,
    estimated_drafting,
    rounds_by_shape,
)
from specdec.drafters.adaptive.gating import Gated, best_speedup
from specdec.drafters.adaptive.head_times import drafting_costs
from specdec.drafters.adaptive.loading import draft_of, drafter_for
from specdec.drafters.common.vocabulary import check_same_tokenizer
from specdec.drafters.draft_block import DraftBlock
from specdec.drafters.draft_tree import DraftTree
from specdec.drafters.lengths import CostAware
from specdec.drafters.lookup import Lookup
from specdec.drafters.memory.drafter import Memory, Repeats
from specdec.drafters.merge import Fallback, Merge
from specdec.errors import SpecdecError, check_integer
from specdec.models.devices import device_facts
from specdec.models.heads import Heads
from specdec.storage import programs, timings

# Few sizes, so that noisy measurements rarely ask for a program that is not compiled yet.
_SIZES = (1, 3, 7, 15, 31, 63)
_LONGEST_COPY = 15
"""Further nodes are better spent on branches, and each level of depth costs every round time."""
_MAX_DRAFT_COST = 0.5
"""The most plain decoding steps that drafting and verifying one token may cost. A slower draft
model hardly ever gives a speed-up."""
_NATIVE_PASS_TOKENS = 96
"""The kernels skip unused slots, but each still has a row of logits, which takes time to clear."""
_DEFERRED = 1024
"""A longer backlog would hold up the other rows of its round."""
_HEAD_ACCEPTANCE = 0.7
"""A head is left out if it would not pay even at this acceptance rate."""
_SHALLOW = 2
# Run eagerly, each of its operations would be compiled, which takes a second in all.
_pass_costs = programs.jit(Costs.of_pass, static_argnums=2)


def auto(
    target: Model,
    draft: Model | Heads | Drafter | None = None,
    *,
    batch_size: int = 1,
    costs: Costs | None = None,
    memory: Memory | None = None,
) -> Drafter:
    """The fastest exact combination for this device and batch size. `repr` shows the choice.

    It times a few passes, unless given `costs`. In 16 bits on XLA it estimates them instead, since
    a timing could change the text there. The result drafts from a `Memory` and from any draft, and
    decides in every round how much of that is worth verifying. `memory` gives it a start or a size.

    `draft` is a model, a head, or the drafter that `drafters.load` gave for either. By default it
    is the head in the target's own checkpoint, if there is one. For a head, `costs.draft_step` is
    the cost of a whole round's drafting.
    """
    check_plugin("target", target, Model, "specdec.load(name)")
    check_integer("batch_size", batch_size, 1)
    memory = Memory() if memory is None else memory
    check_plugin("memory", memory, Memory, "specdec.drafters.Memory.load(path, target)")
    draft = _builtin_head(target) if draft is None else draft_of(draft)
    model = None if isinstance(draft, Heads) else draft
    if isinstance(draft, Heads):
        draft.check(target)
    elif model is not None:
        check_plugin("draft", model, Model, "specdec.load(name)")
        check_same_tokenizer(model, target)
    is_estimated = costs is None and rounds_by_shape(target)
    is_timed = costs is None and not is_estimated
    if is_estimated:
        costs = estimated_costs(target, model, batch_size)
    elif costs is None:
        costs = Costs.measure(target, model, batch_size=batch_size)
    check_plugin("costs", costs, Costs, "specdec.drafters.Costs.measure(target)")
    sizes = [size for size in _SIZES if size < device_facts().widest_pass]
    widths = np.asarray(_pass_costs(costs, np.arange(sizes[-1] + 1), batch_size))
    tokens: int | None = _NATIVE_PASS_TOKENS
    if target.skips_dead_tokens:
        nodes = _most_useful_nodes(widths, sizes)
    else:
        # Every slot costs time in every round, so take only those that barely slow a pass down.
        limit = 1.05 if draft is None else 1.2
        nodes = max((size for size in sizes if widths[size] <= limit), default=0)
        tokens = _cheap_tokens(costs, batch_size, limit)
    if nodes == 0:
        return Plain()
    if not target.skips_dead_tokens:
        costs = Costs(jnp.full(nodes + 1, widths[nodes]), costs.draft_step)
    longest = min(nodes, _LONGEST_COPY)
    memory = dataclasses.replace(memory, nodes=nodes, length=longest)
    if isinstance(draft, Heads):
        head = drafter_for(draft, nodes=nodes)
        if head.length > nodes:  # type: ignore[attr-defined]
            head = drafter_for(draft, nodes=nodes, length=nodes)
        if is_timed:
            (step,) = timings.recall(drafting_costs, target, [head], batch_size)[1]
            costs = dataclasses.replace(costs, draft_step=step)
        elif is_estimated:
            step = estimated_drafting(target, head, batch_size)
            costs = dataclasses.replace(costs, draft_step=step)
        if not _pays(head, costs, batch_size) and not isinstance(head, DraftBlock):
            # Each level of its tree costs a forward pass, so a shallow one may still pay.
            length = min(head.depth, _SHALLOW)
            costs = dataclasses.replace(costs, draft_step=costs.draft_step * length / head.depth)
            head = drafter_for(draft, nodes=nodes, length=length)
        if _pays(head, costs, batch_size):
            # Elsewhere a paused head would take its time all the same.
            head = Gated(head, costs) if target.skips_dead_tokens else head
            return Fallback([memory, head], nodes, costs, enough=6.0, pass_tokens=tokens)
    if model is None or costs.draft_step + widths[1] - 1 > _MAX_DRAFT_COST:
        return Merge([memory], nodes, costs, pass_tokens=tokens)
    # Below this acceptance probability, a node's children are not worth their verification time.
    floor = min(0.2, 3 * float(widths[nodes] - widths[nodes - 1]))
    rule, deferred = CostAware(costs), _DEFERRED if target.skips_dead_tokens else None
    tree = DraftTree(model, nodes, length=10, beam=2, floor=floor, rule=rule, deferred=deferred)
    copies = Repeats.like(memory), Lookup(length=longest, matches=2)
    return Fallback([*copies, tree], nodes, costs, enough=6.0, pass_tokens=tokens)


def _cheap_tokens(costs: Costs, batch_size: int, limit: float) -> int | None:
    """The most tokens, in all rows, of a pass that costs at most `limit` plain steps."""
    if costs.batch_size is None:
        return None
    widths = 2 ** np.arange(11)
    is_cheap = np.asarray(_pass_costs(costs, widths - 1, batch_size)) <= limit
    return batch_size * int(widths[is_cheap].max(initial=1))


def _pays(head: Drafter, costs: Costs, batch_size: int) -> bool:
    return bool(best_speedup(jnp.array([_HEAD_ACCEPTANCE]), head.depth, costs, batch_size)[0] > 1)


def _builtin_head(target: Model) -> Model | Heads | None:
    """Nobody asked for it, so one that cannot be loaded must not stop the decode."""
    try:
        return load_draft(target.info.name, target) if has_builtin_head(target) else None
    except SpecdecError as error:
        warnings.warn(f"Decoding without the target's built-in head. {error}", stacklevel=3)
        return None


def _most_useful_nodes(widths: np.ndarray, sizes: list[int]) -> int:
    """Where unused slots are nearly free, allows a large tree for the rounds that can fill it."""
    per_token = widths / np.arange(1, len(widths) + 1)
    if per_token[-1] >= MAX_TOKEN_COST:
        return 0
    # With experts, a wide pass is dear, but its tokens still cost less than in one half as wide.
    useful = (n for n in sizes if widths[n] <= 3.5 or per_token[n] < 0.9 * per_token[n // 2])
    return max(useful, default=0)
