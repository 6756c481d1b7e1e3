"""Measures start-up time, memory, the cost of each width, and the cost of a long context.

python experiments/resources.py
python experiments/resources.py --parts=contexts --context_methods=plain,draft
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import psutil
from absl import flags
from common.experiment import Experiment, load
from common.launcher import TINY, define_parts, launch

from specdec.analysis.bench import timing
from specdec.analysis.bench.tables import render, table
from specdec.methods.setups import Setup
from specdec.runtime import scheduling

TARGET = flags.DEFINE_string("target", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "The model.")
DRAFT = flags.DEFINE_string("draft", "HuggingFaceTB/SmolLM2-135M-Instruct", "Its draft.")
QUANTIZE = flags.DEFINE_string("quantize", "none", "The target's weights.")
METHODS = flags.DEFINE_list("methods", "plain,draft,auto", "Those whose start is timed.")
CONTEXTS = flags.DEFINE_list("contexts", "200,1000,4000", "Prompt lengths, in tokens.")
CONTEXT_METHODS = flags.DEFINE_list("context_methods", "plain", "Those run at these lengths.")

_PROMPT = "Why is the sky blue?"
_NEW_TOKENS = 16
_QUICK = {"target": TINY, "draft": TINY, "methods": "draft", "contexts": "24"}


def setup_of(method: str) -> Setup:
    drafts = () if method == "plain" else (DRAFT.value,)
    return Setup(
        TARGET.value,
        quantize=QUANTIZE.value,
        draft=drafts,
        method=method,
        max_new_tokens=_NEW_TOKENS,
    )


def job_of(method: str, prompt: str | list[int]) -> scheduling.Job:
    setup = setup_of(method)
    target = setup.load_target(load)
    options = setup.options(target, setup.load_drafts(load))
    return next(scheduling.plan(target, [prompt], eos_ids=(), **options))


def time_start(method: str) -> tuple[float, int]:
    """The seconds until `specdec generate` prints something, and its peak resident bytes."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        print(setup_of(method).to_json(), file=config, flush=True)
        flagged = [f"--config={config.name}", f"--prompt={_PROMPT}"]
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-m", "specdec", "generate", *flagged], stdout=subprocess.PIPE
        ) as child:
            child.stdout.read(1)
            seconds = time.perf_counter() - began
            child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"specdec generate failed with method={method}.")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def start() -> Iterator[list[str]]:
    yield [
        "method",
        "first run s",
        "second run s",
        "peak GB",
        "weights + KV caches GB",
        "excess GB",
    ]
    # All of them before this process loads a model: a child's peak starts at its parent's size.
    runs = {method: (time_start(method), time_start(method)) for method in METHODS.value}
    for method, ((first, _), (second, peak)) in runs.items():
        job = job_of(method, _PROMPT)
        needed = timing.weight_bytes(job.decoder) + timing.state_bytes(job)
        sizes = (f"{size / 1e9:.2f}" for size in (peak, needed, peak - needed))
        yield [method, f"{first:.1f}", f"{second:.1f}", *sizes]


def widths() -> Iterator[list[str]]:
    yield ["tokens in a forward pass", "ms", "against one token"]
    (seconds,) = timing.pass_seconds([(setup_of("plain").load_target(load), 16)], 1)
    for width in (1, 2, 4, 6, 8, 12, 16):
        taken = seconds[width - 1]
        yield [str(width), f"{taken * 1e3:.1f}", f"{taken / seconds[0]:.2f}"]


def contexts() -> Iterator[list[str]]:
    yield ["method", "context", "prefill tokens/s", "ms per round", "KV caches GB", "the rest GB"]
    text = setup_of("plain").load_target(load).info.tokenizer.encode(_PROMPT)
    for method in CONTEXT_METHODS.value:
        for length in map(int, CONTEXTS.value):
            job = job_of(method, (text * length)[:length])
            timing.warm_up(job)
            began = time.perf_counter()
            job.start()
            prefill, rounds = time.perf_counter() - began, []
            caches, resident = timing.state_bytes(job), 0
            while not job.finished:
                resident = max(resident, psutil.Process().memory_info().rss)
                began = time.perf_counter()
                job.advance(1)
                rounds.append(time.perf_counter() - began)
            typical = sorted(rounds)[len(rounds) // 2]
            sizes = (f"{size / 1e9:.2f}" for size in (caches, resident - caches))
            yield [method, str(length), f"{length / prefill:.0f}", f"{typical * 1e3:.1f}", *sizes]


_PARTS: dict[str, Callable[[], Iterator[list[str]]]] = {
    "start": start,
    "widths": widths,
    "contexts": contexts,
}
PARTS = define_parts(_PARTS)


def main(_: Experiment) -> None:
    for name, part in _PARTS.items():
        if name in PARTS.value:
            header, *rows = part()
            print(render(table(header, rows)), end="\n\n", flush=True)


if __name__ == "__main__":
    launch(main, quick=_QUICK)
