"""Every drafter, including those with trained heads, whose weights are random here."""

import dataclasses

import jax
import numpy as np

from specdec import drafters
from specdec.early_exit import SelfDraft, View
from specdec.models import random_transformer
from specdec.models.heads import EagleHead, MedusaHeads, Signature
from specdec.models.precision import Precision
from tests.drafters import table


def _heads(kind, target):
    """They are made for a copy of the target on one device."""
    signature = Signature.of(random_transformer(target.config, native=False))
    empty, rng = kind({}, target.config, signature), np.random.default_rng(0)
    store = Precision.choose(target.dtype, None, target.native).store
    params = jax.tree.map(lambda p: store(p, rng.random(p.shape, "f") - 0.5), empty.declare())
    return dataclasses.replace(empty, params=params)


DRAFTERS = table.DRAFTERS | {
    "medusa": lambda target, draft: drafters.Medusa(_heads(MedusaHeads, target)),
    "eagle": lambda target, draft: drafters.Eagle(_heads(EagleHead, target)),
    "self": lambda target, draft: SelfDraft(View(target, ["0.mlp"])),
}
