"""Benchmarks drafters against plain decoding, and keeps the results as it goes."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from specdec.analysis.bench import accuracy, folder, timing
from specdec.analysis.bench.figures import PLAIN
from specdec.analysis.bench.journal import Journal
from specdec.analysis.bench.report import Report
from specdec.analysis.bench.runs import Progress, Run
from specdec.analysis.bench.upgrades import upgraded_header
from specdec.analysis.bench.workload import Workload, check_prompts
from specdec.contracts import Drafter, Model, Sampling, Verifier
from specdec.decoding.decode import checked_sampling, make_decoder, padded_eos_ids
from specdec.decoding.loop import Decoder
from specdec.decoding.shared import SharedState
from specdec.drafters import Plain
from specdec.drafters.adaptive.costs import Costs
from specdec.errors import SpecdecError, check_integer, check_switch, check_type
from specdec.methods.plugins import code_digest
from specdec.methods.registry import describe
from specdec.models.heads import Heads
from specdec.models.sharding import mesh_of
from specdec.prompting import inputs
from specdec.storage.environment import environment
from specdec.storage.identity import Flexible, arrays_digest, call_pattern, field_values
from specdec.text.tokenizer import Tokenizer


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
        options |= {"sampling": sampling, "refill": (concurrency or 1) > 1}
        run = Run(
            decoders,
            options,
            journal,
            progress,
            weights="" if out is None else weights_of(target, contestants),
            judges_cut=max_new_tokens is not None,
            shared={} if cold else {name: SharedState() for name in decoders},
            is_clocked=shares and all(mesh_of(each) is None for each in decoders.values()),
        )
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
