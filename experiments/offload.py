"""Measures decoding with `offload=True`, as if the target did not fit in memory. Linux only.

    python experiments/offload.py --prompts=prompts.jsonl

Before each round, the pages of the weights' file are dropped from this process and from the page
cache. So every forward pass reads the disk, and the report says how much it read.
"""

import ctypes
import itertools
import mmap
import os
import threading
import time
from typing import Any

import psutil
from absl import flags
from common.experiment import Experiment
from common.launcher import TINY, launch

import specdec
from specdec import clock
from specdec.io.prompts import read_prompts
from specdec.runtime import jobs

TARGET = flags.DEFINE_string("target", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "It is offloaded.")
DRAFT = flags.DEFINE_string("draft", "HuggingFaceTB/SmolLM2-135M-Instruct", "It stays in memory.")
PROMPTS = flags.DEFINE_string("prompts", None, "A file of prompts. By default, one question.")
COUNT = flags.DEFINE_integer("count", 1, "How many of them to use.", lower_bound=1)
TOKENS = flags.DEFINE_integer("max_new_tokens", 32, "For each prompt.", lower_bound=1)
NODES = flags.DEFINE_integer("nodes", 31, "The size of the draft's tree.", lower_bound=1)
FOLDER = flags.DEFINE_string("folder", None, "For the weights' file. By default, the user's cache.")


class PeakMemory(threading.Thread):
    """Samples the memory that no file backs."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.bytes = 0

    def run(self) -> None:
        process = psutil.Process()
        while True:
            memory = process.memory_info()
            self.bytes = max(self.bytes, memory.rss - memory.shared)
            time.sleep(0.01)


def weight_mapping() -> Any:
    (mapping,) = (m for m in psutil.Process().memory_maps(False) if m.path.endswith(".weights"))
    return mapping


def evict(mapping: Any) -> None:
    start, end = (int(address, 16) for address in mapping.addr.split("-"))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED):
        raise OSError(ctypes.get_errno(), "madvise failed")
    with open(mapping.path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def decode_cold(name: str, target: specdec.Model, prompts: list[Any], drafter: Any) -> list[Any]:
    """Prints the speed without prefill, and returns the tokens."""
    process, mapping = psutil.Process(), weight_mapping()
    seconds, read, rounds, answers = 0.0, 0, 0, []
    for job in jobs.plan(
        target, prompts, drafter=drafter, max_new_tokens=TOKENS.value, batch_size=1
    ):
        job.start()
        job.advance(0)  # Compiles.
        while not job.finished:
            evict(mapping)
            before = process.io_counters().read_bytes
            seconds += clock.timed(job.advance, 1)[1]
            read += process.io_counters().read_bytes - before
            rounds += 1
        answers.append(job.tokens(0))
    tokens = sum(map(len, answers))
    print(
        f"{name:>6}: {tokens / seconds:.2f} tokens/s, acceptance length {tokens / rounds:.2f}, "
        f"{seconds / rounds:.2f} s and {read / rounds / 1e9:.2f} GB from the disk per round"
    )
    return answers


def main(_: Experiment) -> None:
    prompts: list[Any] = ["Why is the sky blue?"]
    if PROMPTS.value:
        records = itertools.islice(read_prompts(PROMPTS.value), COUNT.value)
        prompts = [record.first_prompt() for record in records]
    (peak := PeakMemory()).start()

    target, seconds = clock.timed(specdec.load, TARGET.value, offload=FOLDER.value or True)
    print(f"Loaded {target.nbytes / 1e9:.2f} GB in {seconds:.1f} s")
    plain = decode_cold("plain", target, prompts, None)
    print(f"Peak anonymous memory so far: {peak.bytes / 1e9:.2f} GB")
    draft = specdec.load(DRAFT.value, quantize="int8")
    tree = specdec.drafters.DraftTree(draft, nodes=NODES.value, length=8)
    same = decode_cold("tree", target, prompts, tree) == plain
    print(f"Peak anonymous memory with the draft: {peak.bytes / 1e9:.2f} GB. Same tokens: {same}")


if __name__ == "__main__":
    launch(main, quick={"target": TINY, "draft": TINY, "max_new_tokens": 8, "nodes": 8})
