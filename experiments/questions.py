"""Six questions that practitioners argue about. See docs/reproductions.md for the answers.

python experiments/questions.py --config.prompts=question.jsonl
"""

import time
from collections.abc import Iterator

import jax
import numpy as np
from lab import Lab, speed
from studies import Row, Study, launch

from specdec import Sampling
from specdec.analysis import acceptance, theory
from specdec.analysis.bench import timing
from specdec.decoding import loop
from specdec.drafters import DraftModel, DraftTree
from specdec.runtime import scheduling


def rules(lab: Lab) -> Iterator[Row]:
    """Is the rejection rule better than matching a greedy draft? Acceptance, by temperature."""
    for temperature in lab.config.temperatures:
        sampling = Sampling(temperature)
        answers = lab.answers(lab.short_prompts, sampling)
        p, q = (lab.distributions(role, answers, sampling) for role in ("target", "draft"))
        yield {
            "temperature": temperature,
            "rejection": acceptance.by_rejection(p, q).mean(),
            "shared noise": acceptance.by_shared_noise(p, q).mean(),
            "greedy draft": acceptance.by_greedy_draft(p, q).mean(),
        }


def chains(lab: Lab) -> Iterator[Row]:
    """Does a chain of three models beat the best pair?"""
    small, middle = lab.model("draft"), lab.model("middle")
    methods = {}
    for length in lab.config.chain_lengths:
        methods[f"small draft, {length}"] = DraftModel(small, length)
        methods[f"middle draft, {length}"] = DraftModel(middle, length)
        methods[f"chain, {length}"] = DraftModel(middle, length, drafter=DraftModel(small, 3))
    for name, found in lab.race(methods, lab.short_prompts).items():
        yield {"drafter and length": name, **speed(found)}


def trees(lab: Lab) -> Iterator[Row]:
    """Does the draft's second choice pay for its place? What does a tree add to plain's memory?"""
    target, draft = lab.model("target"), lab.model("draft")
    shapes = {f"{n}, {k}": (n, k) for n in lab.config.tree_nodes for k in (1, 2)}
    methods = {
        name: DraftTree(draft, nodes=nodes, length=nodes, branching=choices, beam=choices)
        for name, (nodes, choices) in shapes.items()
    }

    def loop_bytes(drafter: DraftTree | None) -> int:
        job = next(scheduling.plan(target, [[0]], drafter=drafter, max_new_tokens=128))
        state = loop.start.eval_shape(job.decoder, job.request)
        memory = loop.advance.lower(job.decoder, state, 1).compile().memory_analysis()
        return timing.state_bytes(job) + memory.temp_size_in_bytes

    plain = loop_bytes(None)
    for name, found in lab.race(methods, lab.short_prompts).items():
        nodes, choices = shapes[name]
        extra = (loop_bytes(methods[name]) - plain) / 1e6
        yield {"nodes": nodes, "choices": choices, **speed(found), "extra MB": extra}


def losing(lab: Lab) -> Iterator[Row]:
    """Why can 70% acceptance still lose? One draft, before a large and before a small target."""
    for target, draft in (("target", "draft"), ("small_target", "dear_draft")):
        methods = {str(n): DraftModel(lab.model(draft), n) for n in lab.config.losing_lengths}
        for length, found in lab.race(methods, lab.short_prompts, target).items():
            yield {
                "pair": f"{lab.label(draft)} for {lab.label(target)}",
                "length": int(length),
                "acceptance": found.acceptance,
                "draft step": found.draft_step,
                "needs acceptance": theory.break_even(int(length), found.draft_step, found.widths),
                **speed(found),
            }


def batches(lab: Lab) -> Iterator[Row]:
    """At what batch size does speculation stop helping, and what arithmetic does it spend?"""
    config, draft = lab.config, lab.model("draft")
    share = lab.parameters("draft") / lab.parameters("target")
    methods = {str(length): DraftModel(draft, length) for length in config.batch_lengths}
    for size in config.batch_sizes:
        prompts = lab.prompts(max(size, config.count), config.longest_in_batches)
        options = {"batch_size": size, "max_new_tokens": config.batch_tokens}
        for length, found in lab.race(
            methods, prompts[: len(prompts) // size * size], **options
        ).items():
            yield {
                "batch": size,
                "length": int(length),
                "speed-up": found.speedup.value,
                "tokens/s": found.tokens_per_second.value,
                "arithmetic": (found.rounds + found.drafted * (1 + share)) / found.tokens,
            }


def driving(lab: Lab) -> Iterator[Row]:
    """What does one compiled loop gain over the same compiled round, called from Python?"""
    for target, draft in (("target", "draft"), ("small_target", "draft"), ("tiny", "tiny")):
        drafter, rounds = DraftModel(lab.model(draft), 4), lab.config.driven_rounds
        budget = 5 * rounds * (lab.config.driven_turns + 1)
        options = {"drafter": drafter, "max_new_tokens": budget, "eos_ids": ()}
        job = next(scheduling.plan(lab.model(target), lab.short_prompts[:1], **options))
        states = {step: loop.start(job.decoder, job.request) for step in (rounds, 1)}
        seconds: dict[int, list[float]] = {step: [] for step in states}
        for _ in range(lab.config.driven_turns + 1):
            for step in states:
                began = time.perf_counter()
                for _ in range(rounds // step):
                    states[step], decoded = loop.advance(job.decoder, states[step], step)
                    jax.device_get(decoded.finish)  # Python must see whether to go on.
                seconds[step].append((time.perf_counter() - began) / rounds)
        # The first turn compiles.
        inside, outside = (1e3 * np.array(each[1:]) for each in seconds.values())
        yield {
            "target": lab.label(target),
            "ms a round": np.median(inside),
            "ms more from Python": np.median(outside - inside),
            "speed-up": np.median(outside / inside),
        }


if __name__ == "__main__":
    speeds = [["tokens a round"], ["speed-up"]]
    launch(
        "questions",
        [
            Study(rules, "temperature", [["rejection", "shared noise", "greedy draft"]]),
            Study(chains, "drafter and length", speeds),
            Study(trees, "nodes", [*speeds, ["extra MB"]], by="choices"),
            Study(losing, "length", [["acceptance"], ["speed-up"]], by="pair"),
            Study(batches, "batch", [["speed-up"], ["arithmetic"]], by="length"),
            Study(driving, "target", [["speed-up"]]),
        ],
    )
