"""The prompts of a measurement: sampled, counted and fingerprinted before anything runs."""

import bisect
import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from specdec.contracts import Model
from specdec.errors import SpecdecError, check_integer
from specdec.io.audio import Audio, as_audio
from specdec.io.messages import Chat
from specdec.io.prompts import PromptRecord, read_prompts
from specdec.models.spectrogram import RATE
from specdec.prompting import inputs, sources
from specdec.storage.atomic import writing

_MT_BENCH_IDS = {str(number) for number in range(81, 161)}
_MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}
MOST_CATEGORIES = 100


@dataclasses.dataclass(frozen=True)
class Question:
    id: str
    category: str
    prompt: Any
    follow_ups: list[str]
    answers: tuple[str, ...] = ()
    """The references. They are no part of `serialized`, since they change no timing."""

    def serialized(self) -> bytes:
        # Options appear only if there are any, so that stored benchmarks keep their digests.
        own: dict[str, Any] = {}
        if isinstance(self.prompt, Chat):
            own = {"options": self.prompt.options}
        if audio := as_audio(self.prompt):
            data = os.fspath(audio.data) if audio.is_file else audio.samples(RATE)
            fields = vars(audio) | {"data": data, "rate": None if audio.is_file else RATE}
            own = {"prompt": None, "audio": fields}
        try:
            asked = {name: value for name, value in vars(self).items() if name != "answers"}
            return json.dumps(asked | own, default=lambda array: array.tolist()).encode() + b"\n"
        except AttributeError:
            raise SpecdecError(f"Prompt {self.id} is not text, ids or chat messages.") from None


class Workload:
    """Questions kept in a temporary file, so that a pipe can be read twice in little memory.

    Args:
        prompts: The `Path` of a prompt file, records of `read_prompts`, or what `generate` takes.
        per_category: Keep this many of each category. The choice depends only on their text.
        limit: Keep this many in all, taken from the categories in turn.
        turns: Keep this many turns of each conversation.
    """

    def __init__(
        self,
        prompts: Any,
        *,
        per_category: int | None = None,
        limit: int | None = None,
        turns: int | None = None,
    ) -> None:
        for name, value in (("per_category", per_category), ("limit", limit), ("turns", turns)):
            if value is not None:
                check_integer(name, value, 1)
        questions: Iterable[Question] = _questions(prompts, turns)
        if size := per_category or limit:
            questions = _sample(questions, size)[:limit]
        digest, self._count = hashlib.sha256(), 0
        with writing("the prompts to a temporary file", "or set TMPDIR to another folder"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as this object.
            weakref.finalize(self, _discard, self._file)
            for question in questions:
                line = question.serialized()
                self._file.write(line + json.dumps(question.answers).encode() + b"\n")
                digest.update(line)
                self._count += 1
            self._file.flush()
        if not self._count:
            raise SpecdecError("There are no prompts to measure with. Pass at least one.")
        self.digest = digest.hexdigest()[:16]

    @property
    def identity(self) -> str:
        return f"{len(self)} with digest {self.digest}"

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Question]:
        offset = 0
        for _ in range(self._count):
            self._file.seek(offset)
            line, answers = self._file.readline(), self._file.readline()
            offset += len(line) + len(answers)
            fields = json.loads(line) | {"answers": tuple(json.loads(answers))}
            if "options" in fields:
                fields["prompt"] = Chat(fields["prompt"], fields.pop("options"))
            if "audio" in fields:
                fields["prompt"] = Audio(**fields.pop("audio"))
            yield Question(**fields)

    def batches(self, size: int) -> Iterator[list[Question]]:
        questions = iter(self)
        while batch := list(itertools.islice(questions, size)):
            yield batch


def check_prompts(
    target: Model, workload: Workload, chat: bool, chat_options: Mapping[str, Any] | None
) -> None:
    """Refuses a prompt that the target cannot read, before anything is timed."""
    for question in workload:
        label = f"Prompt {question.id}"
        encoded = inputs.encode(target, question.prompt, chat, label, chat_options)
        sources.check_one_window(encoded, label)


def _discard(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # On a full disk, closing repeats the write that failed.
        file.close()


def _questions(prompts: Any, turns: int | None) -> Iterator[Question]:
    if isinstance(prompts, os.PathLike):
        prompts = read_prompts(prompts)
    listed = isinstance(prompts, list | tuple) and prompts and isinstance(prompts[0], PromptRecord)
    if not (listed or isinstance(prompts, Iterator)):
        prompts = inputs.as_list(prompts)[0]
    categories: set[str] = set()
    for number, item in enumerate(prompts, 1):
        if not isinstance(item, PromptRecord):
            prompt = item.tolist() if isinstance(item, np.ndarray) else item
            yield Question(str(number), "", prompt, [])
            continue
        # Spec-Bench reports MT-Bench's eight categories as one of its six groups.
        merged = item.category in _MT_BENCH and item.id in _MT_BENCH_IDS
        category = "mt_bench" if merged else item.category or ""
        if len(categories) < MOST_CATEGORIES:
            categories.add(category)
        category = category if category in categories else "other"
        # In a conversation, nothing says which turn the references answer.
        answers = item.answers if len(item.turns) == 1 else ()
        yield Question(item.id, category, item.first_prompt(), list(item.turns[1:turns]), answers)


def _sample(questions: Iterable[Question], size: int) -> list[Question]:
    """Those with the lowest hashes, so that a larger sample contains a smaller one."""

    def rank(question: Question) -> bytes:
        return hashlib.sha256(repr(question.prompt).encode()).digest()

    kept: dict[str, list[tuple[bytes, Question]]] = {}
    for question in questions:
        group = kept.setdefault(question.category, [])
        bisect.insort(group, (rank(question), question), key=lambda entry: entry[0])
        del group[size:]
    return [entry[1] for row in itertools.zip_longest(*kept.values()) for entry in row if entry]
