"""Choosing the drafter from measurements."""

import numpy as np

from specdec import ops
from specdec.contracts import Drafter, Model
from specdec.decoding.decode import check_plugin
from specdec.decoding.rounds import Plain
from specdec.drafters.costs import Costs, affordable
from specdec.drafters.draft_tree import DraftTree
from specdec.drafters.lengths import CostAware
from specdec.drafters.lookup import Lookup
from specdec.drafters.merge import Fallback
from specdec.drafters.recycling import Recycling
from specdec.drafters.vocabulary import check_same_tokenizer

# Few sizes, so that noisy measurements rarely ask for a program that is not compiled yet.
_SIZES = (1, 3, 7, 15)
_DRAFT_ACCEPTANCE = 0.75


def auto(
    target: Model, draft: Model | None = None, *, batch_size: int = 1, costs: Costs | None = None
) -> Drafter:
    """The fastest exact combination for this device and batch size. `repr` shows the choice.

    It times a few passes, unless given `costs`. The result merges lookup, recycling and the draft's
    tree, and decides in every round how much of that is worth checking.
    """
    check_plugin("target", target, Model, "specdec.load(name)")
    if draft is not None:
        check_plugin("draft", draft, Model, "specdec.load(name)")
        check_same_tokenizer(draft, target)
    if costs is None:
        costs = Costs.measure(target, draft, batch_size=batch_size)
    widths = np.asarray(costs.widths)
    if ops.native_available():
        # Dead slots are nearly free, so leave room for the rounds that can use them.
        nodes = affordable(costs, 3.5, _SIZES) if widths[1] < 1.6 else 0
    else:
        # Every slot is paid for in every round, so take only those that a poor round can afford.
        nodes = affordable(costs, 1.05 if draft is None else 1.2, _SIZES)
        costs = Costs(np.full_like(widths, widths[nodes]), costs.draft_step)  # type: ignore[arg-type]
    if nodes == 0:
        return Plain()
    members: list[Drafter] = [Lookup(length=nodes, matches=2), Recycling(nodes=nodes)]
    if draft is not None and costs.draft_step + widths[1] - 1 < _DRAFT_ACCEPTANCE / 1.5:
        members.append(DraftTree(draft, nodes=nodes, length=8, rule=CostAware(costs)))
    return Fallback(members, nodes, costs, enough=5.0)
