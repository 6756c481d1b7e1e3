"""Every built-in drafter, for the checks that they all must pass."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from specdec import drafters, training
from specdec.drafters import lengths
from specdec.early_exit import SelfDraft, View
from specdec.models import random_transformer
from specdec.models.heads import Eagle3Head, EagleHead, MedusaHeads, Signature
from specdec.models.heads.draft_head import TargetSpec
from specdec.models.heads.eagle3 import with_paired_input
from specdec.models.precision import Precision

COSTS = drafters.Costs([1 + 0.03 * drafted for drafted in range(32)], draft_step=0.05)


def _count_on(tokens, count):
    return (tokens[count - 1] + 1 + jnp.arange(3)) % 6


def _corpus(target):
    return drafters.Corpus(drafters.CorpusIndex.build([list(range(6)) * 4], target), 4, min_match=1)


def _heads(kind, target):
    """Heads with random weights, made for a copy of the target on one device."""
    signature = Signature.of(random_transformer(target.config, native=False))
    return _filled(kind({}, target.config, signature), target)


def _filled(empty, target):
    store, rng = Precision.choose(target.dtype, None, target.native).store, np.random.default_rng(0)
    params = jax.tree.map(lambda p: store(p, rng.random(p.shape, "f") - 0.5), empty.declare())
    return dataclasses.replace(empty, params=params)


def _eagle3(target):
    """A random head with a small vocabulary, which borrows the target's embedding."""
    config = with_paired_input(dataclasses.replace(target.config, layers=1))
    empty = Eagle3Head(
        {},
        config,
        taps=(1, 0, 1),
        target=TargetSpec(config.width),
        output_size=24,
        token_ids=jnp.arange(24) * 4 // 3,
        native=target.native,
        dtype=target.dtype,
    )
    return drafters.Eagle(_filled(empty, target))


def _block(target):
    objective = training.DSpark(random_transformer(target.config, native=False), block=4, rank=8)
    empty = dataclasses.replace(objective.heads({}), native=target.native, dtype=target.dtype)
    return drafters.DraftBlock(_filled(empty, target))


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
    "memory": lambda target, draft: drafters.Memory(7, 4, size=4096),
    "corpus": lambda target, draft: _corpus(target),
    "function": lambda target, draft: drafters.Function(_count_on, length=3),
    "merge": lambda target, draft: drafters.Merge([drafters.Jacobi(4), drafters.Lookahead()]),
    "auto": lambda target, draft: drafters.auto(target, draft, costs=COSTS),
    "fallback": lambda target, draft: drafters.Fallback(
        [drafters.Lookup(3), drafters.DraftModel(draft, 3)]
    ),
    "medusa": lambda target, draft: drafters.Medusa(_heads(MedusaHeads, target)),
    "eagle": lambda target, draft: drafters.Eagle(_heads(EagleHead, target)),
    "eagle3": lambda target, draft: _eagle3(target),
    "block": lambda target, draft: _block(target),
    "self": lambda target, draft: SelfDraft(View(target, ["0.mlp"])),
}
NEED_A_TRANSFORMER = {"medusa", "eagle", "eagle3", "block", "self"}
"""They read the target's hidden states or layers, which a `TableModel` lacks."""
