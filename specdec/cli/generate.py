"""specdec generate --target=NAME [--draft=NAME] (--prompt=TEXT | --prompts=FILE | --audio=FILE)

Answers go to standard output. The settings in force, and how speculation went, go to standard
error.
"""

import dataclasses
import functools
import itertools
import json
import shlex
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from absl import flags

import specdec
from specdec import clock
from specdec.cli import constraints, grouping, options
from specdec.contracts import Drafter, Model
from specdec.decoding.notices import Tally
from specdec.decoding.shared import SharedState
from specdec.drafters.memory.drafter import Memory, memory_in
from specdec.errors import SpecdecError, check_integer
from specdec.io.audio import Audio
from specdec.io.escaping import for_terminal
from specdec.methods.setups import Setup
from specdec.prompting import inputs
from specdec.results import Result
from specdec.runtime import inline
from specdec.storage import sealed
from specdec.text.conversation import next_turn

_LOW_LENGTH, _ENOUGH_ROUNDS = 1.5, 32
_BATCHES_AHEAD = 32
"""So many batches of a file are scheduled together, so that a row that ends is refilled."""


class _Asked(NamedTuple):
    label: str
    prompt: Any
    follow_ups: tuple[str, ...] = ()
    tokens: Any = None


@dataclasses.dataclass
class _Totals:
    tokens: int = 0
    rounds: int = 0
    drafted: int = 0
    failures: list[BaseException] = dataclasses.field(default_factory=list)

    @property
    def length(self) -> float:
        return self.tokens / self.rounds

    def add(self, outcome: Result | BaseException) -> "_Totals":
        if isinstance(outcome, Result):
            self.tokens += len(outcome.tokens)
            self.rounds += outcome.stats.rounds
            self.drafted += outcome.stats.drafted
        else:
            self.failures.append(outcome)
        return self


def define(values: flags.FlagValues) -> None:
    options.define_setup(values)
    options.define(values, "text", "prompt", "The text to answer.")
    options.define_prompt_file(values)
    options.define(values, "text", "audio", "A recording, for Whisper.")
    options.define(values, "text", "language", "Its language, such as de. By default, detected.")
    options.define(values, "text", "task", "transcribe, or translate into English.")
    options.define(values, "integer", "turns", "Answer this many turns of each. Default: all.")
    options.define(values, "switch", "json", "Print one JSON object an answer.", False)
    options.define(
        values, "integer", "top_logprobs", "With --json, list this many tokens a position."
    )
    options.define(values, "text", "save_memory", "A file for what the drafter has learnt.")
    constraints.define(values)


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    setup = Setup(**options.setup_fields(values))
    if setup.coordinator is not None:
        options.reserve_stdout()
    processors, top = constraints.processors(values), values["top_logprobs"].value
    if top is not None and not values["json"].value:
        raise SpecdecError("--top_logprobs applies only with --json.")
    # The first prompt is read now, so that a bad file is refused before the models load.
    prompts = _prompts(values)
    first = list(itertools.islice(prompts, 1))
    target = setup.load_target()
    encoded = (
        each._replace(tokens=setup.encode(target, each.prompt, each.label))
        for each in itertools.chain(first, prompts)
    )
    opening = next(encoded)
    settings = setup.options(target, setup.load_drafts(target=target))
    options.note_settings(setup, settings)
    target = settings.pop("target", target)
    settings.pop("chat_options", None)  # The prompts are token ids by now.
    processors = [*settings.get("processors", ()), *processors]
    settings |= {"processors": processors, "top_logprobs": top or 0, "shared": SharedState()}
    if (destination := values["save_memory"].value) is not None:
        _check_saving(destination, setup, target, settings["drafter"])

    if values["prompts"].value is None and not values["json"].value:
        result, speed = _stream(target, opening.tokens, settings)
        summarize(result, setup, speed)
        totals = _Totals().add(result)
    else:
        totals = _answer_all(values, setup, target, itertools.chain([opening], encoded), settings)
    if destination is not None:
        Memory.of(settings["shared"]).save(destination)
    if totals.rounds >= _ENOUGH_ROUNDS and totals.drafted and totals.length < _LOW_LENGTH:
        options.note(_advice(setup, totals.length))
    if failures := totals.failures:
        raise SpecdecError(f"{len(failures):,} of the answers failed. {failures[0]}")


def _check_saving(destination: str, setup: Setup, target: Model, drafter: Drafter) -> None:
    """Refuses now what could otherwise fail only after all the answers."""
    if memory_in(drafter) is None or setup.coordinator is not None:
        raise SpecdecError(
            "--save_memory needs one host, and a method with a memory: memory, or auto unless it "
            "finds that plain decoding is fastest."
        )
    if sealed.destination(destination).exists():
        Memory.load(destination, target)


def _advice(setup: Setup, length: float) -> str:
    train = f"specdec train --model={shlex.quote(setup.target)} --prompts=FILE --out=FOLDER"
    remedies = [f"train a head on prompts like this, with `{train}`"]
    if not setup.draft:
        remedies.append("name a small model of the same family with --draft")
    if setup.method != "auto":
        remedies.append("try --method=auto")
    elif not (setup.draft or setup.memory):
        remedies.append(
            "draft from earlier answers, with --save_memory=FILE and then --memory=FILE"
        )
    finding = f"Speculation gained little: {length:.2f} tokens a round."
    return f"{finding} You could {'; or '.join(remedies)}."


def _answer_all(
    values: flags.FlagValues,
    setup: Setup,
    target: Model,
    prompts: Iterator[_Asked],
    settings: dict[str, Any],
) -> _Totals:
    seed, tally = inputs.seeds_for(setup.seed, 1)[0], Tally()
    size = setup.batch_size * _BATCHES_AHEAD if setup.batch_size > 1 else 1
    # Several hosts must form the same groups.
    is_piped = values["prompts"].value == "-"
    if is_piped and setup.coordinator is not None:
        is_piped, size = False, setup.batch_size
    groups = grouping.arrived_groups if is_piped else grouping.full_groups
    done, totals, seconds = 0, _Totals(), 0.0
    for group in groups(prompts, size):
        watch = clock.Stopwatch()
        seeds = inputs.seeds_for(seed, len(group), done)
        done += len(group)
        for turn, result in _converse(setup, target, group, seeds, settings, tally):
            totals.add(result)
            if not isinstance(result, Result):
                # It keeps its place, so that the later answers stay in line with their prompts.
                print(
                    json.dumps({"error": str(result)}) if values["json"].value else "\n", flush=True
                )
            elif values["json"].value:
                print(json.dumps(result.to_dict() | ({"turn": turn} if turn else {})), flush=True)
            else:
                print(shown(result.text), end="\n\n", flush=True)
                summarize(result, setup)
        seconds += watch.seconds
    options.note(
        f"{totals.tokens:,} tokens at {totals.tokens / seconds:.1f} tokens/s, with prefill and any "
        "compilation."
    )
    return totals


def _converse(
    setup: Setup,
    target: Model,
    group: list[_Asked],
    seeds: list[int],
    settings: dict[str, Any],
    tally: Tally,
) -> Iterator[tuple[int | None, Result | BaseException]]:
    """The answers in the file's order, with their turn's number if a record has several."""

    def answer(prompts: list[list[int]], seeds: list[int]) -> Iterator[Result | BaseException]:
        own: dict[str, Any] = settings | {"seed": seeds}
        return inline.in_order(*inline.schedule(target, prompts, **own), tally)

    firsts = answer([each.tokens for each in group], seeds)
    if not any(each.follow_ups for each in group):
        yield from ((None, result) for result in firsts)
        return
    results: list[list[Any]] = [[result] for result in firsts]
    prompts = [each.prompt for each in group]
    failure = None
    try:
        for turn in range(max(len(each.follow_ups) for each in group)):
            rows = [row for row, each in enumerate(group) if turn < len(each.follow_ups)]
            if not (rows := [row for row in rows if isinstance(results[row][-1], Result)]):
                break
            tokens = []
            for row in rows:
                said = results[row][-1].text, group[row].follow_ups[turn]
                prompts[row] = next_turn(target.info, prompts[row], *said, setup.chat)
                label = f"{group[row].label}, in turn {turn + 2},"
                tokens.append(setup.encode(target, prompts[row], label))
            for row, result in zip(rows, answer(tokens, [seeds[r] for r in rows]), strict=True):
                results[row].append(result)
    except SpecdecError as error:
        failure = error  # The answers so far are printed first.
    for each, own in zip(group, results, strict=True):
        yield from ((n if each.follow_ups else None, result) for n, result in enumerate(own, 1))
    if failure:
        raise failure


def _prompts(values: flags.FlagValues) -> Iterator[_Asked]:
    text, path, turns = (values[name].value for name in ("prompt", "prompts", "turns"))
    audio, language, task = (values[name].value for name in ("audio", "language", "task"))
    if (text, path, audio).count(None) != 2:
        raise SpecdecError("Give either --prompt=TEXT or --prompts=FILE, or else --audio=FILE.")
    recording = functools.partial(Audio, language=language, task=task)
    is_audio = (audio, language, task) != (None, None, None)
    if is_audio and text is not None:
        raise SpecdecError("--language and --task apply only to recordings. Use --audio=FILE.")
    if path is None:
        for name in ("field", "encoding", "turns"):
            if values[name].value is not None:
                raise SpecdecError(f"--{name} applies only with --prompts.")
        yield _Asked("The prompt", recording(audio) if is_audio else text)
        return
    if turns is not None:
        check_integer("turns", turns, 1)
    for record in options.prompt_records(values):
        prompt = recording(record.first_prompt()) if is_audio else record.first_prompt()
        yield _Asked(f"The prompt at line {record.line}", prompt, record.turns[1:turns])


def _stream(
    target: Model, prompt: list[int], settings: dict[str, Any]
) -> tuple[Result, float | None]:
    """Also the tokens/s after the first round, which waits for prefill and compilation."""
    watch, timed = None, 0
    for piece in specdec.stream(target, prompt, **settings):
        print(shown(piece.text), end="", flush=True)
        if watch is not None:
            timed += 1
        elif not piece.from_drafter:
            watch = clock.Stopwatch()
    print(flush=True)
    assert piece.result is not None
    return piece.result, timed / watch.seconds if watch and timed else None


def shown(text: str) -> str:
    return for_terminal(text) if sys.stdout.isatty() else text


def summarize(result: Result, setup: Setup, speed: float | None = None) -> None:
    stats, length = result.stats, result.stats.tokens_per_round or 0.0
    parts = [
        f"{len(result.tokens)} tokens in {stats.rounds} rounds (acceptance length {length:.2f})",
        f"{stats.accepted} of {stats.drafted} draft tokens accepted",
        f"ended by {result.finish_reason}",
    ]
    if speed is not None:
        parts.insert(1, f"{speed:.1f} tokens/s")
    if stats.reused_tokens:
        parts.append(f"{stats.reused_tokens} prompt tokens reused")
    if setup.temperature or setup.sampling:
        parts.append(f"seed {result.seed}")
    if not result.exact:
        parts.append("LOSSY: this is not the target's own output")
    options.note(f"[{'; '.join(parts)}]")
