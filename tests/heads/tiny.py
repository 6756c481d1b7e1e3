"""The stored heads, and what the tests of autoregressive heads share."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import specdec
from specdec.contracts import Nodes
from tests.models.passes import text_nodes

FILES = Path(__file__).parent / "files"
TEXT = np.random.default_rng(0).integers(0, 32, 14)
PROMPTS = np.random.default_rng(1).integers(0, 32, (4, 5)).tolist()
NEW_TOKENS = 24
STEPS = 3
CHAIN = {"length": STEPS, "branching": 1, "quantize": None}


@functools.cache
def target(**options):
    return specdec.load(FILES / "target", **options)


def expected(name):
    return json.loads((FILES / "expected.json").read_text())[name]


def answers(target, drafter=None, prompts=PROMPTS, **options):
    options |= {"max_new_tokens": NEW_TOKENS, "eos_ids": (), "seed": 0}
    return specdec.generate(target, prompts, drafter=drafter, **options)


@jax.jit
def chain_logits(head, target, text):
    """The head's logits after each token but the first, from its KV cache.

    The target's states go with the tokens up to the root, and the head's own with the last
    `STEPS - 1`, which play the draft.
    """
    root = len(text) - STEPS
    cache = target.init_cache(1, 0, root)
    taps = target.extend(cache, text_nodes(text[None, :root]), head.taps)[0].taps
    features, decoder = head.target_features(taps, None), head.decoder(target)
    cache, logits = decoder.init_cache(1, len(text), root), []
    for first, size in [(1, root), *((root + step, 1) for step in range(1, STEPS))]:
        count = jnp.array([size])
        nodes = Nodes.chain(text[None, first : first + size], cache.length, count)
        fused = head.fuse(target, features[:, -size:], nodes)
        states, cache = decoder.run_layers(fused, cache, nodes, range(head.config.layers))
        features, cache = head.own_features(states[-1]), decoder.commit(cache, count)
        logits.append(head.logits(target, features)[0])
    return jnp.concatenate(logits)


def reference_rounds(text, prompt_size, draft):
    """How many rounds a greedy chain needs for `text`. `draft(start)` gives the tokens after it."""
    size, rounds = prompt_size, 0
    while size < len(text):
        pairs = zip(draft(text[:size]), text[size:], strict=False)
        size += [*(ours == theirs for ours, theirs in pairs), False].index(False) + 1
        rounds += 1
    return rounds
