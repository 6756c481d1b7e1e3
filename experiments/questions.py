"""Six questions that practitioners argue about. See docs/results.md for the answers.

python experiments/questions.py --config.prompts=question.jsonl
"""

import functools
from collections.abc import Iterator

import numpy as np
from common import acceptance, slices
from common.experiment import Experiment
from common.parts import Part, launch_parts
from common.tables import Row, speed_columns

from specdec import Sampling, SpecdecError, clock
from specdec.analysis import theory
from specdec.decoding import parallel
from specdec.drafters import DraftModel, DraftTree
from specdec.runtime import jobs


def rules(experiment: Experiment) -> Iterator[Row]:
    """Is rejection sampling better than matching a greedy draft? These are acceptance rates."""
    for temperature in experiment.config.temperatures:
        sampling = Sampling(temperature)
        answers = experiment.answers(experiment.short_prompts, sampling)
        p, q = (experiment.distributions(role, answers, sampling) for role in ("target", "draft"))
        yield {
            "temperature": temperature,
            "rejection": acceptance.by_rejection(p, q).mean(),
            "shared noise": acceptance.by_shared_noise(p, q).mean(),
            "greedy draft": acceptance.by_greedy_draft(p, q).mean(),
        }


def chains(experiment: Experiment) -> Iterator[Row]:
    """Does staged speculation with three models beat the best pair?"""
    small, middle = experiment.model("draft"), experiment.model("middle")
    methods = {}
    for length in experiment.config.chain_lengths:
        methods[f"small draft, {length}"] = DraftModel(small, length)
        methods[f"middle draft, {length}"] = DraftModel(middle, length)
        methods[f"chain, {length}"] = DraftModel(middle, length, drafter=DraftModel(small, 3))
    for name, found in experiment.benchmark(methods, experiment.short_prompts).items():
        yield {"drafter and length": name, **speed_columns(found)}


def trees(experiment: Experiment) -> Iterator[Row]:
    """Is a token tree faster than a chain, and how much memory does it add to plain decoding?"""
    target, draft = experiment.model("target"), experiment.model("draft")
    shapes = {f"{n}, {k}": (n, k) for n in experiment.config.tree_nodes for k in (1, 2)}
    methods = {
        name: DraftTree(draft, nodes=nodes, length=nodes, branching=choices, beam=choices)
        for name, (nodes, choices) in shapes.items()
    }

    def loop_bytes(drafter: DraftTree | None) -> int:
        job = next(jobs.plan(target, [[0]], drafter=drafter, max_new_tokens=128))
        call = slices.call_for(target, 1, job.form.capacity, drafter=drafter)
        memory = parallel.step.lower(*call).compile().memory_analysis()
        return job.nbytes + memory.temp_size_in_bytes

    plain = loop_bytes(None)
    for name, found in experiment.benchmark(methods, experiment.short_prompts).items():
        nodes, choices = shapes[name]
        extra = (loop_bytes(methods[name]) - plain) / 1e6
        yield {
            "nodes": nodes,
            "branching factor": choices,
            **speed_columns(found),
            "extra MB": extra,
        }


def losing(experiment: Experiment) -> Iterator[Row]:
    """Why can an acceptance rate of 70% still lose? One draft, for a large and a small target."""
    for target, draft in (("target", "draft"), ("small_target", "dear_draft")):
        methods = {
            str(n): DraftModel(experiment.model(draft), n) for n in experiment.config.losing_lengths
        }
        for length, found in experiment.benchmark(
            methods, experiment.short_prompts, target
        ).items():
            yield {
                "pair": f"{experiment.label(draft)} for {experiment.label(target)}",
                "draft length": int(length),
                "acceptance rate": found.acceptance,
                "cost coefficient": found.draft_step,
                "break-even acceptance rate": theory.break_even(
                    int(length), found.draft_step, found.widths
                ),
                **speed_columns(found),
            }


def batches(experiment: Experiment) -> Iterator[Row]:
    """At what batch size does speculation stop helping, and how many operations does it add?"""
    config, draft = experiment.config, experiment.model("draft")
    share = experiment.parameters("draft") / experiment.parameters("target")
    methods = {str(length): DraftModel(draft, length) for length in config.batch_lengths}
    for size in config.batch_sizes:
        prompts = experiment.prompts(max(size, config.count), config.longest_in_batches)
        options = {"batch_size": size, "max_new_tokens": config.batch_tokens}
        for length, found in experiment.benchmark(
            methods, prompts[: len(prompts) // size * size], **options
        ).items():
            yield {
                "batch": size,
                "draft length": int(length),
                "speed-up": found.speedup.value,
                "tokens/s": found.tokens_per_second.value,
                "relative operations": (found.rounds + found.drafted * (1 + share)) / found.tokens,
            }


def driving(experiment: Experiment) -> Iterator[Row]:
    """What does one compiled loop gain over the same compiled round, called from Python?"""
    for target, draft in (("target", "draft"), ("small_target", "draft"), ("tiny", "tiny")):
        drafter, rounds = DraftModel(experiment.model(draft), 4), experiment.config.driven_rounds
        budget = 5 * rounds * (experiment.config.driven_turns + 1) + 1
        options = {"drafter": drafter, "max_new_tokens": budget, "eos_ids": ()}
        trials = {}
        for step in (rounds, 1):
            (job,) = jobs.plan(experiment.model(target), experiment.short_prompts[:1], **options)
            job.start()
            trials[step] = functools.partial(_round_seconds, job, rounds, step)
        seconds = clock.take_turns(trials, experiment.config.driven_turns)
        inside, outside = (1e3 * np.array(each) for each in seconds.values())
        yield {
            "target": experiment.label(target),
            "ms per round": np.median(inside),
            "ms more from Python": np.median(outside - inside),
            "speed-up": np.median(outside / inside),
        }


def _round_seconds(job: jobs.Job, rounds: int, step: int) -> float:
    """The mean over a started job's next `rounds`, which are asked for `step` at a time."""

    def played() -> int:
        return job.results()[0].stats.rounds

    def play() -> None:
        for _ in range(rounds // step):
            job.advance(step)

    before, seconds = played(), clock.timed(play)[1]
    if job.finished:
        raise SpecdecError("The decode ended early, so the timing is void.")
    return seconds / (played() - before)  # A slice also ends once it has enough tokens.


if __name__ == "__main__":
    speeds = [["acceptance length"], ["speed-up"]]
    launch_parts(
        "questions",
        [
            Part(rules, "temperature", [["rejection", "shared noise", "greedy draft"]]),
            Part(chains, "drafter and length", speeds),
            Part(trees, "nodes", [*speeds, ["extra MB"]], by="branching factor"),
            Part(losing, "draft length", [["acceptance rate"], ["speed-up"]], by="pair"),
            Part(batches, "batch", [["speed-up"], ["relative operations"]], by="draft length"),
            Part(driving, "target", [["speed-up"]]),
        ],
    )
