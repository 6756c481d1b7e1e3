"""Training text: reading it from files, and turning it into tokens."""

import dataclasses
import hashlib
import os
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from specdec.contracts import Model
from specdec.decoding.decode import check_plugin
from specdec.errors import SpecdecError
from specdec.io.identity import hashed_fields
from specdec.io.prompts.fields import BadRecord, Fields, checked_text
from specdec.io.prompts.formats import read_rows
from specdec.io.prompts.source import Source
from specdec.io.tensors import StoredTensor
from specdec.models.heads import Signature
from specdec.training.exchanges import encode_exchange


@dataclasses.dataclass(frozen=True)
class Pair:
    """A prompt and its answer, as text. Pairs of one `group` have prompts that start alike."""

    prompt: str
    answer: str
    group: str = ""


@dataclasses.dataclass(frozen=True)
class Example:
    """Token ids. Losses cover the answer, which ends with its EOS."""

    prompt: Sequence[int]
    answer: Sequence[int]
    group: str = ""


@dataclasses.dataclass(frozen=True)
class Recorded:
    """A model's hidden states after `layers`, at each token of one text. They stay on disk."""

    layers: tuple[int, ...]
    source: Signature
    stored: StoredTensor
    """Of shape `[tokens, layers, width]`."""


@dataclasses.dataclass(frozen=True)
class TappedExample(Example):
    """An example from `record_taps`, whose states `Batch.taps` reads in place of the model."""

    taps: dataclasses.InitVar[Recorded | None] = None  # Not a field, which `digest` would hash.

    def __post_init__(self, taps: Recorded | None) -> None:
        object.__setattr__(self, "taps", taps)


def recorded_taps(example: Example) -> Recorded | None:
    return vars(example)["taps"] if isinstance(example, TappedExample) else None


def read_pairs(
    path: str | os.PathLike[str],
    *,
    prompt: str = "{prompt}",
    answer: str = "{answer}",
    group: str = "",
) -> list[Pair]:
    """Reads JSON Lines, JSON or CSV. Each template names a record's fields in braces."""
    templates = [_parse(template) for template in (prompt, answer, group)]
    names = [name for template in templates for _, name in template if name]
    if not names:
        raise SpecdecError(
            f"The template {prompt!r:.60} names no field. Write it like '{{prompt}}'."
        )
    source, pairs = Source(path), []
    for line, row in read_rows(source, names, is_named=True):
        try:
            if not isinstance(row, Fields):
                raise BadRecord(f"this is no record with the fields {', '.join(names)}. Write one")
            pairs.append(Pair(*(_fill(template, row) for template in templates)))
        except BadRecord as problem:
            raise source.error(line, str(problem)) from None
    if not pairs:
        raise source.error(None, "it holds no examples. Write one JSON object on each line")
    return pairs


def encode_pairs(
    model: Model,
    pairs: Iterable[Pair],
    *,
    chat: bool = True,
    chat_options: Mapping[str, Any] | None = None,
) -> list[Example]:
    """Prompts as `generate` encodes them, and answers as plain text with the end of their turn."""
    check_plugin("model", model, Model, "specdec.load(name)")
    if isinstance(pairs, str) or not isinstance(pairs, Iterable):
        raise SpecdecError(f"pairs must be a list of Pair, as from read_pairs, not {pairs!r:.60}.")
    examples = []
    for number, pair in enumerate(pairs, 1):
        if not (hasattr(pair, "prompt") and hasattr(pair, "answer")):
            raise SpecdecError(f"Example {number} is a {type(pair).__name__}, and not a Pair.")
        ids = encode_exchange(
            model, pair.prompt, pair.answer, chat, chat_options, f"example {number}"
        )
        examples.append(Example(*ids, pair.group))
    return examples


def check_examples(examples: Sequence[Example], model: Model) -> None:
    if not isinstance(examples, Sequence) or not examples:
        raise SpecdecError("There are no examples. Pass a list with at least one.")
    for number, example in enumerate(examples, 1):
        if not isinstance(example, Example):
            raise SpecdecError(
                f"Example {number} is a {type(example).__name__}. Make examples with encode_pairs."
            )
        ids = np.array([*example.prompt, *example.answer])
        if not (len(example.prompt) and len(example.answer)):
            raise SpecdecError(f"Example {number} lacks a prompt or an answer. Give it both.")
        if ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < model.vocab_size:
            raise SpecdecError(
                f"Example {number} holds something other than token ids of {model.info.name}. "
                "Encode it with that model."
            )
        if len(ids) > model.max_context:
            raise SpecdecError(
                f"Example {number} has {len(ids):,} tokens, and the context of {model.info.name} "
                f"holds {model.max_context:,}. Shorten it."
            )


def check_recorded(examples: Sequence[Example], model: Model) -> None:
    """Refuses a mixture of recordings, and states that another model gave."""
    records = [recorded_taps(example) for example in examples]
    if len({each and (each.layers, each.source.sample) for each in records}) > 1:
        raise SpecdecError(
            "The examples must all have recorded taps, of the same model and layers, or none. "
            "Record them with one call of record_taps."
        )
    if records[0] and not records[0].source.accepts(model):
        raise SpecdecError(
            f"The taps were recorded from {records[0].source.name}, which was quantized or has "
            f"other weights than {model.info.name}. Record them with that model."
        )


def digest(examples: Iterable[Example]) -> str:
    """Changes with any token, group or order."""
    hashed = hashlib.sha256()
    for example in examples:
        first, later = hashed_fields(example)
        named = (f"{name}={np.asarray(value).tolist()}" for name, value in later.items())
        for value in (*first.values(), *named):
            data = value.encode() if isinstance(value, str) else np.array(value, np.int32).tobytes()
            hashed.update(len(data).to_bytes(8) + data)
    return hashed.hexdigest()


def _parse(template: Any) -> list[tuple[str, str | None]]:
    try:
        return [(text, name) for text, name, _, _ in string.Formatter().parse(template)]
    except (TypeError, ValueError) as error:
        raise SpecdecError(
            f"{template!r:.60} is not a template ({error}). Write it like '{{question}}'."
        ) from None


def _fill(template: list[tuple[str, str | None]], row: Fields) -> str:
    return "".join(text + (_text(row, name) if name else "") for text, name in template)


def _text(row: Fields, name: str) -> str:
    value = row.get(name)
    if value is None:
        keys = [key for key, _ in row.pairs]
        raise BadRecord(
            f"{name!r} is missing or empty among {keys!r:.200}. Fill it in, or name other fields "
            "in the `prompt` and `answer` templates"
        )
    if isinstance(value, bool | list | dict | Fields):
        raise BadRecord(f"{name!r} is not text. Write it as a string")
    return checked_text(str(value))
