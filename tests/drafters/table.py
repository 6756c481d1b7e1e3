"""Every built-in drafter, for the checks that they all must pass."""

import jax.numpy as jnp

from specdec import drafters
from specdec.drafters import lengths

COSTS = drafters.Costs([1 + 0.03 * guesses for guesses in range(32)], draft_step=0.05)


def _count_on(tokens, count):
    return (tokens[count - 1] + 1 + jnp.arange(3)) % 6


def _corpus(target):
    return drafters.Corpus(drafters.CorpusIndex.build([list(range(6)) * 4], target), 4, min_match=1)


DRAFTERS = {
    "draft": lambda target, draft: drafters.DraftModel(draft),
    "chain": lambda target, draft: drafters.DraftModel(
        target, length=5, drafter=drafters.DraftModel(draft, length=2)
    ),
    "lookup_under_draft": lambda target, draft: drafters.DraftModel(
        draft, length=6, drafter=drafters.Lookup(length=3, matches=2), rule=lengths.Confidence(0.3)
    ),
    "tree": lambda target, draft: drafters.DraftTree(draft),
    "lookup": lambda target, draft: drafters.Lookup(),
    "jacobi": lambda target, draft: drafters.Jacobi(),
    "lookahead": lambda target, draft: drafters.Lookahead(),
    "recycling": lambda target, draft: drafters.Recycling(),
    "corpus": lambda target, draft: _corpus(target),
    "function": lambda target, draft: drafters.Function(_count_on, length=3),
    "merge": lambda target, draft: drafters.Merge([drafters.Jacobi(4), drafters.Lookahead()]),
    "auto": lambda target, draft: drafters.auto(target, draft, costs=COSTS),
}
