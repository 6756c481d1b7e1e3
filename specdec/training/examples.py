"""Training examples: prompts and their answers, as tokens."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from specdec.checkpoints.tensors import StoredTensor
from specdec.contracts import Model
from specdec.decoding.decode import check_plugin
from specdec.errors import SpecdecError
from specdec.models.heads import Signature
from specdec.storage.identity import Flexible, hashed_fields
from specdec.training.exchanges import encode_exchange
from specdec.training.pairs import Pair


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


def data_identity(examples: Sequence[Example], model: Model) -> Flexible:
    """The digest, which also matches a run of release 0.1.0 on the same data.

    Those have no count, and their answers may end with the configs' first EOS, or with none.
    """
    eos_ids = model.info.eos_ids

    def ending_with(end: Sequence[int]) -> Iterator[Example]:
        for example in examples:
            has_end = type(example) is Example and example.answer[-1] in eos_ids
            answer = [*example.answer[:-1], *end]
            yield dataclasses.replace(example, answer=answer) if has_end else example

    earlier = (digest(ending_with(end)) for end in ((), eos_ids[:1]))
    own = digest(examples)
    return Flexible(f"{len(examples)} examples, {own}", "|".join([own, *earlier]))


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
