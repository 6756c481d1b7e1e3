"""Settings that only a device can decide, on a quarter of the target's layers to compile sooner."""

import dataclasses
import functools
from typing import Any

from device_checks import models, timing
from device_checks.report import Report
from device_checks.timing import Call, sizes_of
from specdec import drafters
from specdec.models.devices import assuming, device_facts
from specdec.ops.platforms import tuned


def tuning(**changes: Any) -> Any:
    return functools.partial(timing.as_on_an_accelerator, **changes)


def _ways(report: Report, kernel: str) -> dict[str, Any]:
    """The settings with and without that kernel, or only the latter where none can run."""
    backend = report.facts["kernels"]
    uses = {"kernel": True, "XLA": False} if backend else {"XLA": False}
    return {name: tuning(kernels=backend, **{kernel: is_used}) for name, is_used in uses.items()}


def quantized(report: Report) -> None:
    target, sizes = models.shallow(report), sizes_of(report)
    calls = {f"Plain, {report.facts['dtype']}": Call(target, sizes)}
    for form in ("int8",) if report.facts["quick"] else ("int8", "int4"):
        for name, setting in _ways(report, "product_kernel").items():
            with setting():  # The form of the tables depends on it.
                small = models.shallow(report, quantize=form)
            calls[f"Plain, {form}, {name}"] = Call(small, sizes, setting=setting)
    timing.compare(report, calls)


def attention(report: Report) -> None:
    if not report.facts["kernels"]:
        report.add("The attention kernel", "Skipped", "It does not run on this device.")
        return
    target, sizes, groups = models.shallow(report), sizes_of(report), []
    wide = models.SetAcceptance(drafters.Lookup(length=15), 0.0)  # Every token takes a round.
    cases = [(sizes.room, None), (4 * sizes.room, None), (4 * sizes.room, wide)]
    for room, drafter in cases[: 1 if report.facts["quick"] else None]:
        call = Call(target, sizes._replace(room=room), drafter)
        what = f"{'15 draft tokens' if drafter else 'Plain'}, room for {room:,}"
        groups.append(
            {
                f"{what}, {name} attention": dataclasses.replace(call, setting=setting)
                for name, setting in _ways(report, "attention_kernel").items()
            }
        )
    timing.compare(report, *groups)


def sizes(report: Report) -> None:
    """The tree's size, the CPU's loops in place of straight-line code, and the prefill chunk."""
    target, quick = models.shallow(report), report.facts["quick"]
    plain, head = Call(target, sizes_of(report)), models.block_head(target)
    trees = {
        f"A block head's tree of {nodes}": dataclasses.replace(
            plain, drafter=drafters.DraftBlock(head, nodes=nodes)
        )
        for nodes in ((7,) if quick else (15, 63))
    }
    loops = {f"Plain, chunks of {device_facts().chunk}": plain}
    if not quick:
        loose = tuning(steady_sums=False)
        loops["Plain, sums in any order"] = dataclasses.replace(plain, setting=loose)
        on_cpu = functools.partial(tuned, forms="cpu")
        loops["Plain, the CPU's loops"] = dataclasses.replace(plain, setting=on_cpu)
    for chunk in () if quick else sorted({128, 256, 512} - {device_facts().chunk}):
        setting = functools.partial(assuming, device_facts()._replace(ridge=chunk))
        loops[f"Plain, chunks of {chunk}"] = dataclasses.replace(plain, setting=setting)
    timing.compare(report, loops, trees)
