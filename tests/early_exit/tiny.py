"""One small model and one batch, so that the tests share compilations."""

import dataclasses

import jax
import numpy as np

import specdec
from specdec.early_exit import ExitHeads
from specdec.models import TransformerConfig, random_transformer
from specdec.models.heads import Signature

CONFIG = TransformerConfig(vocab_size=32, width=32, layers=4, heads=2, kv_heads=1, max_context=80)
MODEL = random_transformer(CONFIG)
DRAFT = random_transformer(dataclasses.replace(CONFIG, layers=1))
PROMPTS = [[1, 2, 3, 4, 5], [6], [7, 8, 9], [3] * 9]
EXITS = (1, 2)
SAMPLED = specdec.Sampling(temperature=0.8, repetition_penalty=1.3)


def run(model, prompts=PROMPTS, **options):
    options = {"batch_size": 4, "max_new_tokens": 24, "seed": [0, 1, 2, 3]} | options
    return specdec.generate(model, prompts, **options)


def tokens(results):
    return [result.tokens for result in results]


def exits(results):
    return np.stack([r.stats.drafter["exit_layers"][: len(r.tokens)] for r in results])


def heads(*parts, bias=0.0):
    """Heads with zero weights, so that the bias alone decides."""
    empty = ExitHeads({}, CONFIG, Signature.of(MODEL), layers=EXITS, parts=parts)

    def fill(parameter):
        return np.full(parameter.shape[::-1], bias * (parameter.kind == "plain"), np.float32)

    return dataclasses.replace(empty, params=jax.tree.map(fill, empty.declare()))
