"""One small model, its data and its shapes, so that the training tests share compilations."""

import dataclasses

import numpy as np

from specdec import training
from specdec.models import TransformerConfig, random_transformer
from tests.models.passes import full_pass

CONFIG = TransformerConfig(
    vocab_size=32, width=32, layers=1, heads=2, kv_heads=1, mlp_width=64, max_context=32
)
SETTINGS = training.Settings(steps=6, rows=4, length=48, learning_rate=1e-2, checkpoint_every=2)
PROMPTS = np.random.default_rng(0).integers(0, 32, (8, 5)).tolist()
EXAMPLES = [
    training.Example(prompt, prompt[::-1] + prompt[: i % 3]) for i, prompt in enumerate(PROMPTS)
]


def model(seed=0, **changes):
    return random_transformer(dataclasses.replace(CONFIG, **changes), seed, native=False)


def settings(**changes):
    return dataclasses.replace(SETTINGS, **changes)


def log_probs(model, text):
    """In float64, after each token of one text, from the decoding path with its cache."""
    tokens = np.pad(text, (0, 24 - len(text)))[None]
    return log_softmax(full_pass(model, tokens)[0, : len(text)])


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))
