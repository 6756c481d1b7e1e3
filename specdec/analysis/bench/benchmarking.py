"""Benchmarks drafters against plain decoding, and keeps the results as it goes."""

import collections
import contextlib
import dataclasses
import functools
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specdec.analysis.bench import accuracy, answers, folder, timing
from specdec.analysis.bench.figures import PLAIN
from specdec.analysis.bench.journal import Journal
from specdec.analysis.bench.report import Report
from specdec.analysis.bench.upgrades import upgraded_header
from specdec.analysis.bench.workload import Question, Workload, check_prompts
from specdec.contracts import Drafter, Model, Sampling, Verifier
from specdec.decoding.compiling import clearings
from specdec.decoding.decode import checked_sampling, make_decoder, padded_eos_ids
from specdec.decoding.loop import Decoder
from specdec.decoding.shared import SharedState
from specdec.drafters import DraftModel, Plain
from specdec.drafters.adaptive.costs import Costs
from specdec.drafters.memory.drafter import memory_in
from specdec.errors import SpecdecError, check_integer, check_switch, check_type
from specdec.methods.plugins import code_digest
from specdec.methods.registry import describe
from specdec.models.heads import Heads
from specdec.models.sharding import mesh_of
from specdec.prompting import inputs
from specdec.results import Result
from specdec.runtime import jobs
from specdec.runtime.scoring import predictions
from specdec.storage.environment import environment
from specdec.storage.identity import Flexible, arrays_digest, call_pattern, field_values
from specdec.text.conversation import next_turn
from specdec.text.tokenizer import Tokenizer

_PROBES = 7
_TIMES = ("prefill_seconds", "first_token_seconds", "decode_seconds", "phases")
_WAVES = 4
"""With `concurrency`, so many prompts to a row are timed and stored together."""

Progress = Callable[[str, int, int], None]
"""Is told what is being done, and how many steps of how many are finished."""


@dataclasses.dataclass(frozen=True)
class Contestant:
    """A method that needs more than a drafter.

    Attributes:
        target: Another form of the target, such as its int8 weights.
        identity: JSON values that tell whether stored results are this method's. By default,
            the description of its parts.
        weights: The pytree whose arrays tell that too. By default, the drafter.
    """

    drafter: Drafter
    verifier: Verifier | None = None
    target: Model | None = None
    identity: Any = None
    weights: Any = None


def benchmark(
    target: Model,
    methods: Mapping[str, Drafter | Contestant],
    prompts: Any,
    *,
    sampling: Sampling | None = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
    stop: str | Sequence[str] | None = None,
    chat: bool = True,
    chat_options: Mapping[str, Any] | None = None,
    eos_ids: Sequence[int] | None = None,
    skip_special_tokens: bool = True,
    batch_size: int = 1,
    concurrency: int | None = None,
    cold: bool = False,
    shares: bool = False,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Progress = lambda *_: None,
) -> Report:
    """Measures named methods against plain decoding. `print` the report to read it.

    Args:
        target: The model whose output is wanted.
        methods: Drafters by name. "plain" is added.
        prompts: A `Workload`, or what one takes.
        max_new_tokens: By default 128, or 1,024 if there are reference answers. An answer that
            the default limit cuts off is not judged.
        concurrency: In place of `batch_size`: so many rows, each refilled as its answer ends.
        cold: Start each batch with a new shared state. By default each method carries its own
            from prompt to prompt, as an `Engine` does.
        shares: Clock drafting and verifying within real rounds, as the command does. That
            compiles one more program for each method. Otherwise, or on a mesh, they are estimated.
        out: A folder for the report and `results.jsonl`. The same call continues that file where
            it ended, unless `overwrite` deletes it first.
        progress: Is called before each step.

    The other arguments are those of `generate`.
    """
    check_type("out", out, str | os.PathLike | None, "a path")
    check_type("progress", progress, Callable, "a function")
    switches = {"cold": cold, "shares": shares, "overwrite": overwrite}
    for name, value in (switches | {"skip_special_tokens": skip_special_tokens}).items():
        check_switch(name, value)
    if max_new_tokens is not None:
        check_integer("max_new_tokens", max_new_tokens, 1)
    check_integer("batch_size", batch_size, 1)
    if concurrency is not None:
        check_integer("concurrency", concurrency, 1)
        if batch_size != 1:
            raise SpecdecError("Give batch_size or concurrency, not both.")
        if cold and concurrency > 1:
            raise SpecdecError("Rows that are refilled cannot start cold. Use batch_size.")
        batch_size = concurrency
    check_integer("seed", seed, 0, 2**64 - 1)
    if not isinstance(methods, Mapping) or not all(isinstance(name, str) for name in methods):
        raise SpecdecError("methods must map names to drafters, as in {'lookup': Lookup()}.")
    if PLAIN in methods:
        raise SpecdecError(f"{PLAIN!r} is the baseline, which always runs. Use another name.")
    contestants = {
        name: method if isinstance(method, Contestant) else Contestant(method)
        for name, method in {PLAIN: Plain(), **methods}.items()
    }
    sampling = checked_sampling(inputs.sampling_for(target, sampling))
    decoders = {
        name: make_decoder(each.target or target, each.drafter, each.verifier)
        for name, each in contestants.items()
    }
    workload = prompts if isinstance(prompts, Workload) else Workload(prompts)
    check_prompts(target, workload, chat, chat_options)
    options = {
        "max_new_tokens": max_new_tokens or default_limit(workload),
        "stop": inputs.stop_strings(target, stop),
        "chat": chat,
        "batch_size": batch_size,
    }
    # These count only where they are set, so that results stored without them still match.
    options |= {"chat_options": dict(chat_options)} if chat_options else {}
    options |= {} if skip_special_tokens else {"skip_special_tokens": False}
    if eos_ids is not None:
        checked = padded_eos_ids(target, eos_ids).tolist()
        options["eos_ids"] = [token for token in checked if token >= 0]
    config = options | {
        "target": target.info.name,
        "target bytes": timing.weight_bytes(target),
        "methods": {name: _identity(contestants[name], decoders[name]) for name in decoders},
        "prompts": workload.identity,
        "sampling": field_values(sampling),
        "seed": seed,
        **({"cold": True} if cold else {}),
        **({"concurrency": concurrency} if concurrency else {}),
        **environment(),
    }
    if overwrite and out is not None:
        folder.clear(out)
    with contextlib.ExitStack() as stack:
        place = stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        path, form = Path(place, folder.RESULTS), folder.VERSION
        journal = Journal(path, config, upgraded_header, version=form, remedy=folder.REMEDY)
        stack.enter_context(journal)
        weights = "" if out is None else weights_of(target, contestants)
        options |= {"sampling": sampling, "refill": (concurrency or 1) > 1}
        run = _Run(decoders, options, journal, progress, weights, max_new_tokens is not None)
        run.shared = {} if cold else {name: SharedState() for name in decoders}
        run.is_clocked = shares and all(mesh_of(each) is None for each in decoders.values())
        run.finish(workload, seed)
        report = Report.from_entries(journal.config, journal)
    if out is not None:
        folder.save_report(report, out)
    return report


def default_limit(workload: Workload) -> int:
    """A worked solution needs room to reach its result."""
    return 1024 if any(question.answers for question in workload) else 128


def weights_of(target: Model, contestants: Mapping[str, Contestant]) -> str:
    """Tells apart runs whose parts have the same names and sizes, as after retraining in place."""
    whole = (Model, Heads, Costs)
    trees = [
        (each.target, each.drafter if each.weights is None else each.weights)
        for each in contestants.values()
    ]
    parts = {id(x): x for x in jax.tree.leaves((target, trees), lambda x: isinstance(x, whole))}
    # Costs are timings, which differ from one process to the next.
    digests = [arrays_digest(x) for x in parts.values() if not isinstance(x, Costs)]
    classes = (type(part) for x in contestants.values() for part in (x.drafter, x.verifier))
    digests += filter(None, map(code_digest, classes))
    tokenizer = target.info.tokenizer
    text = tokenizer.digest if isinstance(tokenizer, Tokenizer) else None
    return accuracy.digest([digests, [f"{text} {target.info.eos_ids}"]])


def _identity(contestant: Contestant, decoder: Decoder) -> Any:
    if contestant.identity is not None:
        return contestant.identity
    parts, in_full = (decoder.drafter, decoder.verifier), functools.partial(describe, in_full=True)
    text = f"{{}}, {{}}, {timing.weight_bytes(decoder.target, decoder.drafter)} bytes"
    patterns = (call_pattern(part, in_full) for part in parts)
    return Flexible(text.format(*map(in_full, parts)), text.format(*patterns))


@dataclasses.dataclass
class _Run:
    decoders: dict[str, Decoder]
    options: dict[str, Any]
    journal: Journal
    progress: Progress
    weights: str
    judges_cut: bool
    """Whether the user chose the limit, so that an answer counts as it stands there."""
    is_clocked: bool = False
    warm: set[tuple[Any, ...]] = dataclasses.field(default_factory=set)
    shared: dict[str, SharedState] = dataclasses.field(default_factory=dict)
    """Only the timed runs use these, so they hold no answer before its prompt has been timed."""
    asked: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    """The hashes of the prompts that those have seen."""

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
                compiling[name] = timing.warm_up(job)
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
