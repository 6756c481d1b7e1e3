"""What a dense model in one row does not show: experts, recurrent layers and an `Engine`."""

import dataclasses
import functools
from typing import Any

import numpy as np

import specdec
from device_checks import models, timing
from device_checks.report import Report
from device_checks.timing import Call, sizes_of
from specdec import clock, drafters
from specdec.models.shapes import QWEN3_5_0_8B, QWEN3_30B_A3B
from specdec.models.traffic import bytes_read

_MIXTURE_LAYERS, _PASSES = 4, 32
_ROWS = 8


def mixture(report: Report) -> None:
    """A pass against the time to read the experts that its tokens are expected to choose."""
    facts, sizes = report.facts, sizes_of(report)
    config = dataclasses.replace(QWEN3_30B_A3B, layers=_MIXTURE_LAYERS)
    config = models.with_experts(models.SHAPES["tiny"]) if facts["quick"] else config
    calls, needed = {}, {}
    for quantize in (None,) if facts["quick"] else (None, "int4"):
        with timing.as_on_an_accelerator():
            target = models.echo_model(config, quantize=quantize, mesh=facts["mesh"])
        for width in (16, 1):
            name = f"A mixture's pass of width {width}, {quantize or facts['dtype']}"
            calls[name] = functools.partial(_passes, target, width, sizes.room)
            needed[name] = float(bytes_read(target, width))
    for name, _ in timing.first_calls(report, calls):
        seconds = timing.median_seconds(calls[name], sizes.repeats) / _PASSES
        share = needed[name] / facts["bandwidth"] / seconds
        notes = f"{config.layers} layers; {share:.0%} of the bandwidth"
        report.add(name, f"{1e3 * seconds:.3f} ms", notes)


def _passes(target: specdec.Model, width: int, room: int) -> Any:
    with timing.as_on_an_accelerator():
        return timing.passes(target, width, 64, room, _PASSES)


def recurrent(report: Report) -> None:
    facts, sizes = report.facts, sizes_of(report)
    config = dataclasses.replace(QWEN3_5_0_8B, layers=8)
    config = models.with_recurrence(models.SHAPES["tiny"]) if facts["quick"] else config
    target = models.echo_model(config, mesh=facts["mesh"])
    chain = models.SetAcceptance(drafters.Lookup(length=7), facts["acceptance"])
    plain, drafted = "A recurrent model, plain", "A recurrent model, 7 draft tokens"
    timing.compare(report, {plain: Call(target, sizes), drafted: Call(target, sizes, chain)})


def engine(report: Report) -> None:
    """Clients that all come at once, with a chain as long as the tree that `auto` would verify."""
    facts, sizes, target = report.facts, sizes_of(report), models.shallow(report)
    slots = 3 if facts["quick"] else drafters.auto(target, batch_size=_ROWS).slots
    chain = slots and models.SetAcceptance(drafters.Lookup(length=slots), facts["acceptance"])
    rng, options = np.random.default_rng(0), {"max_new_tokens": sizes.new_tokens, "eos_ids": ()}

    def serve(server: specdec.Engine, clients: int) -> list[specdec.Result]:
        lengths = rng.integers(1, sizes.room // 2, clients)
        prompts = [rng.integers(target.vocab_size, size=length).tolist() for length in lengths]
        return [x.result() for x in [server.submit(prompt, **options) for prompt in prompts]]

    with specdec.Engine(target, drafter=chain or None, batch_size=_ROWS) as server:
        serve(server, 2)  # Compiles.
        for clients in (1, _ROWS, 4 * _ROWS)[: 2 if facts["quick"] else None]:
            results, seconds = clock.timed(serve, server, clients)
            what = f"An Engine, {clients} at once, at a SET acceptance rate"
            if any(x.tokens != x.prompt_tokens[-1:] * sizes.new_tokens for x in results):
                report.fail(what, "The tokens are wrong.")
                continue
            notes = f"{target.config.layers} layers; {_ROWS} rows of {slots} slots; with prefill"
            report.add(what, f"{clients * sizes.new_tokens / seconds:,.0f} tokens/s", notes)
