"""Each Pallas kernel against XLA's own result. Every later figure rests on these."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from device_checks.report import Report
from device_checks.timing import as_on_an_accelerator, first_calls
from specdec import ops
from specdec.ops.pages import PAGE

_TOLERANCE = 0.05
"""The largest error, over the spread of XLA's values. Rounding to bfloat16 gives about 0.02."""

Case = tuple[Callable[..., jax.Array], tuple[Any, ...]]


def kernels(report: Report) -> None:
    backend, quick = report.facts["kernels"], report.facts["quick"]
    if not backend:
        report.add("The kernels", "Skipped", "They do not run here.")
        return
    width, cached = (128, 70) if quick else (2048, 1500)
    cases = {
        "Attention of a tree over pages": (_attention, 16, cached),
        "An int4 product": (_product, "int4", 16, width),
        "Experts in int8": (_experts, "int8", 16, width),
    }
    if not quick:
        cases |= {
            "Attention of one token": (_attention, 1, cached),
            "Attention of a prefill chunk": (_attention, 256, cached),
            "An int8 product of one token": (_product, "int8", 1, width),
            "An int4 product of a prefill chunk": (_product, "int4", 256, width),
            "Experts in MXFP4, one token": (_experts, "mxfp4", 1, width),
        }
        if backend != "tpu":  # It has a ragged product of its own.
            cases["Experts in bfloat16"] = _experts, "bfloat16", 16, width
    calls = {name: functools.partial(_error, backend, *case) for name, case in cases.items()}
    for name, error in first_calls(report, calls):
        notes = f"On {backend}, the largest error is {error:.4f} of the spread of XLA's values"
        if error <= _TOLERANCE:  # NaN fails too.
            report.add(name, "Passed", notes)
        else:
            report.fail(name, notes)


def _error(backend: str, build: Callable[..., Case], *sizes: Any) -> float:
    function, arguments = build(*sizes)
    results = []
    for wanted in (False, backend):
        with as_on_an_accelerator(kernels=wanted):
            traced = jax.jit(function).trace(*arguments)
            if any(x in str(traced.jaxpr) for x in ("product", "tree_attention")) != bool(wanted):
                raise RuntimeError("The program takes another path than the one to check.")
            results.append(np.float32(traced.lower().compile()(*arguments)))
    return float(np.abs(results[1] - results[0]).max() / results[0].std())


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _attention(tokens: int, cached: int) -> Case:
    """Two rows of different lengths in shuffled pages. Up to 16 tokens form a binary tree."""
    pages, slots, is_chain = -(-(cached + tokens) // PAGE), np.arange(tokens), tokens > 16
    pools = _normal(2, 1, 2, 2 * pages * PAGE, 128).astype("bfloat16")
    table = np.int32(np.random.default_rng(0).permutation(2 * pages).reshape(2, pages))
    parents, depths = (slots - 1, slots) if is_chain else ((slots - 1) // 2, np.log2(slots + 1))
    length = np.int32([cached, cached * 2 // 3])
    layout = ops.Layout(
        length,
        0 * length,
        np.int32([tokens, tokens // 2 + 1]),
        np.int32([parents] * 2),
        length[:, None] + np.int32(depths),
        is_chain=is_chain,
    )

    def attend(*operands: Any) -> jax.Array:
        return ops.attention(*operands, native=False, scale=0.1)[0]

    return attend, (_normal(2, tokens, 2, 6, 128), ops.KV(*pools, table=table), layout)


def _product(form: str, tokens: int, width: int) -> Case:
    weight = ops.make_weight(_normal(width, width), form, native=False)
    x = _normal(1, tokens, width).astype("bfloat16")
    return functools.partial(ops.linear, out_dtype="float32"), (x, weight)


def _experts(form: str, tokens: int, width: int) -> Case:
    count, inner = 16, max(width // 8, 64)
    matrices = _normal(count, 2 * inner, width) / width**0.5, _normal(count, width, inner)
    stacks = [ops.make_stack(count, x.__getitem__, form, native=False) for x in matrices]
    x, chosen = _normal(1, tokens, width), _normal(1, tokens, count).argsort()[..., :4]
    shares = np.full(chosen.shape, 0.25, np.float32)
    return ops.experts, (x.astype("bfloat16"), np.int32(chosen), shares, ops.ExpertWeights(*stacks))
