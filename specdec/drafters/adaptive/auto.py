"""Choosing the drafter from measurements."""

import jax.numpy as jnp
import numpy as np

from specdec.contracts import Drafter, Model
from specdec.decoding.decode import check_plugin
from specdec.decoding.rounds import Plain
from specdec.drafters.adaptive.costs import Costs
from specdec.drafters.adaptive.lengths import CostAware
from specdec.drafters.common.vocabulary import check_same_tokenizer
from specdec.drafters.draft_tree import DraftTree
from specdec.drafters.lookup import Lookup
from specdec.drafters.merge import Fallback, Merge
from specdec.drafters.recycling import Recycling
from specdec.errors import check_integer

# Few sizes, so that noisy measurements rarely ask for a program that is not compiled yet.
_SIZES = (1, 3, 7, 15)
_MAX_DRAFT_COST = 0.5
"""The most plain decoding steps that drafting and verifying one token may cost. A slower draft
model hardly ever gives a speed-up."""


def auto(
    target: Model, draft: Model | None = None, *, batch_size: int = 1, costs: Costs | None = None
) -> Drafter:
    """The fastest exact combination for this device and batch size. `repr` shows the choice.

    It times a few passes, unless given `costs`. The result merges lookup with the draft's tree,
    or else with recycling, and decides in every round how much of that is worth verifying.
    """
    check_plugin("target", target, Model, "specdec.load(name)")
    check_integer("batch_size", batch_size, 1)
    if draft is not None:
        check_plugin("draft", draft, Model, "specdec.load(name)")
        check_same_tokenizer(draft, target)
    if costs is None:
        costs = Costs.measure(target, draft, batch_size=batch_size)
    check_plugin("costs", costs, Costs, "specdec.drafters.Costs.measure(target)")
    widths = np.asarray(costs.of_pass(jnp.arange(_SIZES[-1] + 1), batch_size))
    if target.skips_dead_tokens:
        # Unused slots are nearly free, so allow a large tree for the rounds that can fill it.
        limit = 3.5 if widths[1] < 1.6 else 0
    else:
        # Every slot costs time in every round, so take only those that barely slow a pass down.
        limit = 1.05 if draft is None else 1.2
    nodes = max((size for size in _SIZES if widths[size] <= limit), default=0)
    if nodes == 0:
        return Plain()
    if not target.skips_dead_tokens:
        costs = Costs(jnp.full(nodes + 1, widths[nodes]), costs.draft_step)
    lookup = Lookup(length=nodes, matches=2)
    if draft is None or costs.draft_step + widths[1] - 1 > _MAX_DRAFT_COST:
        return Merge([lookup, Recycling(nodes=nodes)], nodes, costs)
    # Below this acceptance probability, a node's children are not worth their verification time.
    floor = min(0.2, 3 * float(widths[nodes] - widths[nodes - 1]))
    tree = DraftTree(draft, nodes, length=10, beam=2, floor=floor, rule=CostAware(costs))
    return Fallback([lookup, tree], nodes, costs, enough=6.0)
