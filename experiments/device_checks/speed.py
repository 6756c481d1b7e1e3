"""The device itself, and the whole target: plain decoding, speculative rounds and wider passes."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import jax
import numpy as np

import specdec
from device_checks import models, timing
from device_checks.models import SHAPES, SetAcceptance, echo_model
from device_checks.report import Report
from device_checks.timing import Call, sizes_of
from specdec import drafters
from specdec.drafters.adaptive.estimates import estimated_costs
from specdec.models import Transformer, random_transformer
from specdec.models.sharding import as_mesh
from specdec.models.traffic import bytes_read
from specdec.ops.platforms import MODEL, kernel_backend, tuned
from specdec.storage import memory

_DRAFTS = {"llama-3-70b": "llama-3-1b", "llama-3-8b": "llama-3-1b", "tiny": "tiny"}
_BY_MEMORY = ("llama-3-8b", "llama-3-1b", "smollm2-135m")
_ROOM_FOR_THE_REST = 1.75
"""The target's share of the memory is at most one over this: drafts and autotuning need some."""
_DRAFT_LENGTH = 4
_PLAIN, _SAMPLED = "Plain decoding", "Plain decoding, top-k and top-p"
_HEAD = f"A block head's {models.BLOCK} draft tokens"
_DRAFT = f"A draft model's {_DRAFT_LENGTH} draft tokens"


def largest_shape(available: float) -> str:
    """The largest target that fits into that many bytes, in this device's default precision."""
    for name in _BY_MEMORY:
        weights = random_transformer(SHAPES[name], native=False, abstract=True).nbytes
        if _ROOM_FOR_THE_REST * weights <= available:
            break
    return name


def device(report: Report) -> None:
    found, quick, name = jax.local_devices()[0], report.facts["quick"], report.facts["target"]
    if found.platform == "cpu" and not quick:
        raise specdec.SpecdecError(
            "JAX sees no GPU or TPU. Use a Python whose JAX does, or pass --quick for the CPU."
        )
    if name is not None and name not in SHAPES:
        raise specdec.SpecdecError(f"--target must be one of {', '.join(SHAPES)}, not {name!r}.")
    available = memory.available_bytes() or math.inf
    shards = as_mesh(mesh).shape[MODEL] if (mesh := report.facts["mesh"]) else 1
    name = name or ("tiny" if quick else largest_shape(available * shards))
    target = random_transformer(SHAPES[name], native=False, abstract=True)
    notes = f"JAX {jax.__version__}, {available / 1e9:.0f} GB available, mesh {mesh}"
    with timing.as_on_an_accelerator():
        usual = kernel_backend()
    with tuned(kernels=found.platform == "tpu"):  # There they are tried, although off by default.
        kernels = usual or kernel_backend()
    notes += f"; kernels on {usual}" if usual else "; no kernels by default"
    report.add("Device", found.device_kind, notes, platform=found.platform, kernels=kernels)
    sizes, draft = sizes_of(report), _DRAFTS.get(name, "smollm2-135m")
    dtype = target.loaded_dtype
    report.add(
        "Target",
        f"{name}, {dtype}, {target.nbytes / 1e9:.2f} GB",
        f"Random weights; {draft} as the draft model; one row; {sizes.new_tokens} new tokens after "
        f"{sizes.room - sizes.new_tokens:,}; medians of {sizes.repeats}",
        target=name,
        draft=draft,
        dtype=dtype,
    )
    measured = timing.bandwidth(2**22 if quick else 2**30, 2 * sizes.repeats - 1)
    figure = f"{measured / 1e9:,.0f} GB/s"
    report.add("Memory bandwidth", figure, "Measured on one device", bandwidth=measured * shards)


def decoding(report: Report) -> None:
    facts = report.facts
    calls = _calls(report, (_PLAIN, *[_SAMPLED] * (not facts["quick"]), _HEAD, _DRAFT))
    limit = _token_bytes(calls[_PLAIN].target, calls[_PLAIN].sizes) / facts["bandwidth"]
    plain = None
    for name, found in timing.timings(report, calls):
        kept = {name: found.round}
        if calls[name].drafter is None:
            plain = found if name == _PLAIN else plain
            notes = (
                f"{1e3 * found.token:.2f} ms a token, {limit / found.token:.0%} of the bandwidth; "
                f"first token after {1e3 * found.first_token:.0f} ms"
            )
            report.add(name, f"{1 / found.token:.1f} tokens/s", notes, **kept)
            continue
        step = plain.token if plain else math.nan
        notes = f"{found.round / step:.2f} plain steps"
        report.add(name, f"{1e3 * found.round:.2f} ms a round", notes, **kept)
        what = f"The same at a SET acceptance rate of {facts['acceptance']}"
        if plain and found.result.tokens != plain.result.tokens:
            report.fail(what, "The tokens are not those of plain decoding.")
            continue
        notes = (
            f"{1 / found.token:.1f} tokens/s, acceptance length "
            f"{found.result.stats.acceptance_length:.2f}. A real rate depends on the text."
        )
        report.add(what, f"{step / found.token:.2f} x plain", notes)


def graphs(report: Report) -> None:
    """`decoding` again, in a process whose CUDA graphs may hold loops."""
    facts, label = report.facts, "`while` in CUDA graphs"
    if facts["platform"] != "gpu" and not facts["quick"]:
        report.add(label, "Skipped", "This is no GPU.")
        return
    calls = _calls(report, (_PLAIN,) if facts["quick"] else (_PLAIN, _DRAFT))
    names = {f"{name}, {label}": name for name in calls}
    for what, found in timing.timings(report, {k: calls[name] for k, name in names.items()}):
        if set(found.result.tokens) != {found.result.prompt_tokens[-1]}:
            report.fail(what, "The tokens are wrong.")
            continue
        default = facts.get(names[what])
        notes = f"{found.round / default:.2f} x the time without" if default else ""
        report.add(what, f"{1e3 * found.round:.2f} ms a round", notes)


def passes(report: Report) -> None:
    sizes, count = sizes_of(report), 32
    target = echo_model(SHAPES[report.facts["target"]], mesh=report.facts["mesh"])
    cached, estimate = sizes.room - sizes.new_tokens, estimated_costs(target, None, 1)
    widths = (1, 16) if report.facts["quick"] else (1, 16, 4, 8, 32, 64)
    calls = {
        f"A forward pass of width {width}": functools.partial(
            timing.passes, target, width, cached, sizes.room, count
        )
        for width in widths
    }
    one = math.nan
    for name, result in timing.first_calls(report, calls):
        width = jax.block_until_ready(result).shape[1]
        seconds = timing.median_seconds(calls[name], sizes.repeats) / count
        one = seconds if width == 1 else one
        notes = f"{seconds / one:.2f} x one token's; estimated {estimate.of_pass(width - 1, 1):.2f}"
        report.add(name, f"{1e3 * seconds:.2f} ms", notes)


def _calls(report: Report, names: Iterable[str]) -> dict[str, Call]:
    facts, sizes = report.facts, sizes_of(report)
    target = echo_model(SHAPES[facts["target"]], mesh=facts["mesh"])

    def call(name: str) -> Call:
        if name == _HEAD:
            drafter = drafters.DraftBlock(models.block_head(target), branching=1)
        elif name == _DRAFT:
            config = dataclasses.replace(SHAPES[facts["draft"]], vocab_size=target.vocab_size)
            draft = echo_model(config, 1, mesh=facts["mesh"], replicate=bool(facts["mesh"]))
            drafter = drafters.DraftModel(draft, length=_DRAFT_LENGTH)
        else:
            sampling = specdec.Sampling(0.8, top_k=50, top_p=0.95) if name == _SAMPLED else None
            return Call(target, sizes, sampling=sampling)
        return Call(target, sizes, SetAcceptance(drafter, facts["acceptance"]))

    return {name: call(name) for name in names}


def _token_bytes(target: Transformer, sizes: timing.Sizes) -> float:
    """What a plain token has to read: the weights, and the live part of the KV cache."""
    config, entries = target.config, sizes.room - sizes.new_tokens / 2
    size = np.dtype(target.loaded_dtype).itemsize
    entry = 2 * config.layers * config.kv_heads * config.head_dim * size
    return float(bytes_read(target, 1)) + entries * entry
