"""Whether this device gives plain decoding's tokens with each kind of drafter, and right logits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specdec
from device_checks import models
from device_checks.report import Report
from device_checks.timing import as_on_an_accelerator, first_calls
from specdec import Nodes, drafters, verifiers
from specdec.models import TransformerConfig, random_transformer

# The heads and widths are multiples of 128, as in real models, so that the same kernels run.
_CONFIG = TransformerConfig(8192, 512, 2, 4, 2, 128, 1024, max_context=2048)
_SAMPLINGS = (specdec.Sampling(), specdec.Sampling(0.8, top_k=50, top_p=0.95))
_TREE = np.array([-1, 0, 0, 1, 1, 2, 3, 6])
_DEPTHS = np.array([0, 1, 1, 2, 2, 2, 3, 4])
_TOLERANCE = 0.05
"""The root mean square error of logits, over their spread. Rounding to bfloat16 gives 0.01."""

_ROUNDED = "plain decoding in 16 bits"
"""There a near tie may round otherwise, so the answers are counted and not judged."""

Check = Callable[[], Any]
Checks = dict[str, tuple[Check, str | None]]
"""With each, the name of the one whose result it must give."""


def exactness(report: Report) -> None:
    dense = models.SHAPES["tiny"] if report.facts["quick"] else _CONFIG
    configs = {"": dense, "experts": models.with_experts(dense)}
    configs["recurrent"] = models.with_recurrence(dense)

    @functools.cache
    def model(kind: str = "", **settings: Any) -> specdec.Model:
        with as_on_an_accelerator():  # The form of quantized tables depends on it.
            return random_transformer(configs[kind], native=False, **settings)

    passes = _passes(model, report.facts)
    checks, found = passes | _decodes(model, report.facts), {}
    # The references come first, so each is there when the checks that need it have run.
    for name, result in first_calls(report, {name: pair[0] for name, pair in checks.items()}):
        found[name], reference = result, checks[name][1]
        if reference in found:
            judge = _judge_logits if name in passes else _judge_tokens
            judge(report, name, result, found[reference], reference)


def _decodes(model: Callable[..., Any], facts: dict[str, Any]) -> Checks:
    """In float32, where rounding hardly ever decides. The draft is the same model in 16 bits."""
    quick, low = facts["quick"], _narrow(facts)
    target, draft = model(dtype="float32"), model(**low)
    rng, lengths = np.random.default_rng(0), (30, 3) if quick else (600, 40, 3)
    prompts = [np.resize(rng.integers(target.vocab_size, size=9), n).tolist() for n in lengths]

    def answers(settings: dict[str, Any], options: dict[str, Any]) -> list[specdec.Result]:
        placed = model(**{"dtype": "float32"} | settings)
        # Rejection sampling gives other draws than plain sampling does, so only greedy is compared.
        samplings = _SAMPLINGS[:1] if "verifier" in options else _SAMPLINGS
        options = options | {"max_new_tokens": 16 if quick else 64, "eos_ids": (), "seed": 0}
        with as_on_an_accelerator():
            runs = [specdec.generate(placed, prompts, sampling=x, **options) for x in samplings]
        return [result for run in runs for result in run]

    chain = {"drafter": drafters.DraftModel(draft)}
    free = {"drafter": drafters.Merge([drafters.Lookup(matches=2), drafters.Recycling()], 15)}
    groups: dict[str, Any] = {"plain decoding": ({}, {"a draft model's chain": chain})}
    if not quick:
        groups["plain decoding"][1].update(
            {
                "a draft model's tree": {"drafter": drafters.DraftTree(draft)},
                "a block head": {"drafter": drafters.DraftBlock(models.block_head(target))},
                "rows decoded alone": {"batch_size": 1},
                "rejection sampling": chain | {"verifier": verifiers.Rejection()},
                "block verification": chain | {"verifier": verifiers.Block()},
            }
        )
        groups |= {
            _ROUNDED: (low, {f"a tree in {low['dtype']}": free}),
            "a mixture": ({"kind": "experts"}, {"a mixture's tree": free}),
            "a recurrent model": ({"kind": "recurrent"}, {"a recurrent model's tree": free}),
        }
    checks: Checks = {}
    for reference, (settings, cases) in groups.items():
        checks[reference] = functools.partial(answers, settings, {}), None
        for name, own in cases.items():
            checks[f"Exactness of {name}"] = functools.partial(answers, settings, own), reference
    if not quick:
        offloaded = functools.partial(answers, {"on_host": True}, {})
        checks["Exactness of offload"] = offloaded, "plain decoding"
    return checks


def _narrow(facts: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": "bfloat16" if facts["dtype"] == "float32" else facts["dtype"]}


def _passes(model: Callable[..., Any], facts: dict[str, Any]) -> Checks:
    cached, low = 20 if facts["quick"] else 300, _narrow(facts)

    def logits(settings: dict[str, Any], **changes: Any) -> Check:
        target = model(**settings)

        def check() -> np.ndarray:
            with as_on_an_accelerator(**changes):
                return np.asarray(_tree_logits(target, cached))

        return check

    reference = "float32 without kernels"
    return {
        reference: (logits({"dtype": "float32"}, kernels=False), None),
        f"Logits in {low['dtype']}": (logits(low), reference),
    }


@functools.partial(jax.jit, static_argnames="cached")
def _tree_logits(model: specdec.Model, cached: int) -> jax.Array:
    """The logits of a draft tree after a text, in two rows whose texts differ in length."""
    tokens = jax.random.randint(jax.random.key(0), (2, cached + len(_TREE)), 0, model.vocab_size)
    lengths = jnp.array([cached, cached // 3])
    cache = model.init_cache(2, 512, 512)
    cache = model.extend(cache, Nodes.chain(tokens[:, :cached], 0 * lengths, lengths))[1]
    chain = Nodes.chain(tokens[:, cached:], lengths, jnp.full(2, len(_TREE)))
    tree = dataclasses.replace(
        chain,
        positions=lengths[:, None] + _DEPTHS,
        parents=jnp.tile(_TREE, (2, 1)),
        is_chain=False,
    )
    return model.extend(model.commit(cache, lengths), tree)[0].logits


def _judge_tokens(report: Report, name: str, found: Any, expected: Any, reference: str) -> None:
    same = sum(a.tokens == b.tokens for a, b in zip(found, expected[: len(found)], strict=True))
    accepted = sum(result.stats.accepted for result in found)
    notes = f"{same} of {len(found)} answers are those of {reference}"
    if same == len(found) or reference == _ROUNDED:
        report.add(
            name,
            "Passed" if same == len(found) else "Rounded otherwise",
            f"{notes}; {accepted} draft tokens accepted",
        )
    else:
        report.fail(name, notes)


def _judge_logits(report: Report, name: str, found: Any, expected: Any, reference: str) -> None:
    error = np.sqrt(np.mean((found - expected) ** 2)) / expected.std()
    notes = f"Error {error:.4f} of their spread, against {reference}"
    if error <= _TOLERANCE:  # NaN fails too.
        report.add(name, "Passed", notes)
    else:
        report.fail(name, notes)
