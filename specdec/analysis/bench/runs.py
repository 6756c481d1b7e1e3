"""One run of a benchmark: every method answers every batch, and each batch is stored."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from specdec import clock
from specdec.analysis.bench import accuracy, answers, folder, timing
from specdec.analysis.bench.figures import PLAIN
from specdec.analysis.bench.journal import Journal
from specdec.analysis.bench.workload import Question, Workload
from specdec.contracts import Drafter, Model
from specdec.decoding.compiling import clearings
from specdec.decoding.loop import Decoder
from specdec.decoding.shared import SharedState
from specdec.drafters import DraftModel
from specdec.drafters.memory.drafter import memory_in
from specdec.errors import SpecdecError
from specdec.methods.registry import describe
from specdec.models.heads import Heads
from specdec.prompting import inputs
from specdec.results import Result
from specdec.runtime import jobs
from specdec.runtime.scoring import predictions
from specdec.text.conversation import next_turn

_PROBES = 7
_TIMES = ("prefill_seconds", "first_token_seconds", "decode_seconds", "phases")
_WAVES = 4
"""With `concurrency`, so many prompts to a row are timed and stored together."""

Progress = Callable[[str, int, int], None]
"""Is told what is being done, and how many steps of how many are finished."""


@dataclasses.dataclass
class Run:
    """Measures the batches that `journal` lacks, with the `options` of `jobs.plan`.

    Attributes:
        weights: The digest that stored batches must have.
        judges_cut: Whether the user chose the limit, so that an answer counts as it stands there.
        shared: Only the timed runs use these, so they hold no answer before its prompt is timed.
        is_clocked: Whether drafting and verifying are clocked within real rounds.
    """

    decoders: dict[str, Decoder]
    options: dict[str, Any]
    journal: Journal
    progress: Progress
    weights: str
    judges_cut: bool
    shared: dict[str, SharedState]
    is_clocked: bool
    warm: set[tuple[Any, ...]] = dataclasses.field(default_factory=set)
    asked: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    """The hashes of the prompts that `shared` has seen."""

    def finish(self, workload: Workload, seed: int) -> None:
        size = self.options["batch_size"] * (_WAVES if self.options["refill"] else 1)
        done = np.zeros(math.ceil(len(workload) / size), bool)
        probes, judged_by = 0, {}
        for entry in self.journal:
            probes += "probe" in entry
            if entry.get("weights", self.weights) != self.weights:
                raise SpecdecError(
                    f"{self.journal.path} was measured with other weights, tokenizer files or "
                    f"plug-in code under the same names. {folder.REMEDY}."
                )
            if "batch" in entry:
                done[entry["batch"]] = True
                judged_by[entry["batch"]] = entry.get("references")
        for index, questions in enumerate(workload.batches(size)):
            if judged_by.get(index) not in (None, _references(questions).get("references")):
                raise SpecdecError(
                    f"{self.journal.path} was judged by other answers than prompt "
                    f"{questions[0].id} or its batch has now. {folder.REMEDY}."
                )
        if done.any():
            warnings.warn(
                f"{done.sum()} of {len(done)} batches are already in {self.journal.path}, and "
                "are not measured again.",
                stacklevel=3,
            )
        for index, questions in enumerate(workload.batches(size)):
            if not done[index]:
                # Spread over the run, so that one slow spell cannot set every pass's price.
                if probes < _PROBES:
                    self.progress("Timing single passes", int(done.sum()), len(done))
                    self.journal.append({"probe": self._probe(max(1, 4 // len(done)))})
                    probes += 1
                self.progress("Decoding", int(done.sum()), len(done))
                seeds = inputs.seeds_for(seed, len(questions), index * size)
                self.journal.append(self._converse(index, questions, seeds))
                done[index] = True
        self.progress("Finished", len(done), len(done))

    def _probe(self, repeats: int) -> dict[str, Any]:
        """What is known of each method before it runs, with the costs of its passes."""
        baseline = self.decoders[PLAIN].target
        widest = min(32, max(8, *(each.drafter.slots + 1 for each in self.decoders.values())))
        drafts = {
            name: each.drafter.model
            for name, each in self.decoders.items()
            if isinstance(each.drafter, DraftModel) and each.drafter.drafter is None
        }
        models = {id(model): (model, 1) for model in drafts.values()}
        models |= {id(each.target): (each.target, widest) for each in self.decoders.values()}
        curves = timing.pass_seconds(list(models.values()), self.options["batch_size"], repeats)
        seconds = dict(zip(models, curves, strict=True))
        return {
            name: {
                "description": describe(each.drafter),
                "head": _head_kind(each.drafter),
                "drafts": draft_names(each.drafter),
                "exact": each.target is baseline and baseline.exact and each.verifier.exact,
                "same_noise": each.verifier.shares_noise
                or bool(self.options["sampling"].is_greedy),
                "weight_bytes": timing.weight_bytes(each.target, each.drafter),
                "pass_seconds": seconds[id(each.target)],
                "draft_seconds": seconds[id(drafts[name])][0] if name in drafts else None,
                # Only the native kernels skip a proposal's empty slots.
                "paid_slots": None if each.target.skips_dead_tokens else each.drafter.slots,
            }
            for name, each in self.decoders.items()
        }

    def _converse(self, index: int, questions: list[Question], seeds: list[int]) -> dict[str, Any]:
        """Plays every turn. All methods continue plain's answer, so that they get one prompt."""
        target, chat = self.decoders[PLAIN].target, self.options["chat"]
        prompts = {row: question.prompt for row, question in enumerate(questions)}
        turns: list[dict[str, Any]] = []
        while prompts:
            rows = [(questions[row], prompt, seeds[row]) for row, prompt in prompts.items()]
            measured, replies = self._measure(index, *zip(*rows, strict=True))
            asked, prompts = prompts, {}
            for (row, prompt), reply in zip(asked.items(), replies, strict=True):
                for follow_up in questions[row].follow_ups[len(turns) :][:1]:
                    longer = next_turn(target.info, prompt, reply.text, follow_up, chat)
                    try:
                        label = f"A turn of {questions[row].id}"
                        inputs.encode(target, longer, chat, label, self.options.get("chat_options"))
                        prompts[row] = longer
                    except SpecdecError as error:
                        warnings.warn(f"Skipped: {error}", stacklevel=1)
            turns.append(measured)
        return {"batch": index, "turns": turns, "weights": self.weights, **_references(questions)}

    def _measure(
        self,
        index: int,
        questions: Sequence[Question],
        prompts: Sequence[Any],
        seeds: Sequence[int],
    ) -> tuple[dict[str, Any], list[Result]]:
        names = list(self.decoders)
        first = index % len(names)  # No method always runs its prefill first.
        planned = {}
        for name in names[first:] + names[:first]:
            each = self.decoders[name]
            parts = {key: getattr(each, key) for key in ("drafter", "verifier")}
            parts |= {"shared": self.shared.get(name), "seed": list(seeds)}
            planned[name] = next(jobs.plan(each.target, list(prompts), **parts, **self.options))
        compiling = dict.fromkeys(names, 0.0)
        for name, job in planned.items():
            if (key := (name, job.form, clearings())) not in self.warm:
                self.warm.add(key)
                compiling[name] = clock.timed(job.warm_up)[1]
                if self.is_clocked:
                    job.warm_up(clocked=True)
        sizes = {name: job.nbytes for name, job in planned.items()}
        timing.check_room(sum(sizes.values()))
        single_rounds = bool(self.options["stop"])
        laps = timing.race(planned, single_rounds=single_rounds, clocked=self.is_clocked)
        plain = laps[PLAIN].results
        warmth = self._warmth([hash(tuple(result.prompt_tokens)) for result in plain])

        def row(name: str, number: int, result: Result) -> dict[str, Any]:
            question, job = questions[number], planned[name]
            return (
                {"id": question.id, "category": question.category}
                | ({"prompt": answers.asked(prompts[number])} if name == PLAIN else {})
                | answers.record(result, plain[number])
                | {"logprob": self._logprob(name, result)}
                | (warmth[number] | _preloaded(job) if job.learns else {})
                | accuracy.judged(result, question.answers, self.judges_cut)
            )

        return {
            name: {key: getattr(laps[name], key) for key in _TIMES}
            | {"compile_seconds": compiling[name], "cache_bytes": sizes[name]}
            | {"batch_rounds": laps[name].rounds}
            | {"rows": [row(name, *each) for each in enumerate(laps[name].results)]}
            for name in names
        }, plain

    def _warmth(self, prompts: list[int]) -> list[dict[str, int]]:
        """What a shared state had seen before each of these prompts."""
        found, size = [], self.options["batch_size"]
        for number, prompt in enumerate(prompts):
            ended = prompts[: max(number - size + 1, 0)]  # As many as made room for it.
            earlier, is_known = self.asked.total() + len(ended), prompt in self.asked
            found.append({"learns": 1, "earlier": earlier, "repeated": is_known or prompt in ended})
        self.asked.update(prompts if self.shared else ())
        return found

    def _logprob(self, name: str, result: Result) -> float:
        """Under the baseline, since a lossy target thinks well of its own answers."""
        baseline = self.decoders[PLAIN].target
        if self.decoders[name].target is baseline:
            return sum(result.logprobs)
        return float(predictions(baseline, result.prompt_tokens, result.tokens).logprobs.sum())


def _references(questions: list[Question]) -> dict[str, str]:
    """What a batch was judged by. The header lacks it, so results without accuracy still match."""
    references = [question.answers for question in questions]
    return {"references": accuracy.digest(references)} if any(references) else {}


def _preloaded(job: jobs.Job) -> dict[str, int]:
    memory = memory_in(job.decoder.drafter)
    return {"preloaded": int(memory is not None and memory.start is not None)}


def _head_kind(drafter: Drafter) -> str | None:
    parts = jax.tree.leaves(drafter, lambda part: isinstance(part, Heads))
    return next((part.kind for part in parts if isinstance(part, Heads)), None)


def draft_names(drafter: Drafter) -> list[str]:
    """The models and heads that it drafts with."""
    parts = jax.tree.leaves(drafter, lambda part: isinstance(part, Model))
    names = [part.info.name for part in parts if isinstance(part, Model)]
    kind = _head_kind(drafter)
    return [*dict.fromkeys(names), *[f"a head ({kind})"] * bool(kind)]
