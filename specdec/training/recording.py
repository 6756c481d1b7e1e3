"""A model's hidden states, written to disk once, for heads to train on.

`record` keeps those of its own answers at unit scale, which is all that exit heads need.
`record_taps` keeps those of whole texts as they are, for draft heads, which attend to the text.
"""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from safetensors import SafetensorError
from safetensors.numpy import load_file

from specdec.api import generate
from specdec.checkpoints.export import write_tensors
from specdec.checkpoints.tensors import StoredTensor, read_header
from specdec.contracts import Context, History, Model, Review, State
from specdec.contracts.model import for_texts
from specdec.decoding.prefill import chunk_size, empty_taps, prefill
from specdec.drafters.common.vocabulary import check_same_tokenizer, fitted
from specdec.early_exit.heads import checked_layers
from specdec.early_exit.parts import check_transformer
from specdec.errors import SpecdecError, check_integer, check_type
from specdec.io.files import damaged
from specdec.models import Transformer
from specdec.models.heads import Signature, unit_scale
from specdec.ops.rows import write_rows
from specdec.prompting import inputs
from specdec.pytrees import pytree, static
from specdec.runtime.scoring import predictions
from specdec.storage.atomic import atomic_write
from specdec.training import runs
from specdec.training.examples import Example, Recorded, TappedExample, check_examples, digest
from specdec.training.recorder import Recorder


@dataclasses.dataclass(frozen=True)
class Place(Example):
    """One token of a recording."""

    index: int = 0


@pytree
class Recording:
    """An entry for each token of some greedy answers.

    Attributes:
        states: Before the token, after each of `layers` and after the last layer, at unit scale.
        answers: The number of the prompt that each token answers.
        proposed: The draft model's greedy token in that place, if there was a draft model.
        confidence: The draft model's probability of that token.
    """

    layers: tuple[int, ...] = static()
    source: Signature = static()
    states: Float[Array, "N layers+1 H"] = dataclasses.field(repr=False)
    tokens: Int[Array, " N"]
    answers: Int[Array, " N"]
    proposed: Int[Array, " N"] | None = None
    confidence: Float[Array, " N"] | None = None

    def examples(self) -> list[Example]:
        """What `train` takes along with an objective that has this recording."""
        return [Place([0], [token], index=i) for i, token in enumerate(self.tokens.tolist())]


def record(
    model: Transformer,
    prompts: Sequence[inputs.Prompt],
    out: str | os.PathLike[str],
    layers: Iterable[int],
    *,
    draft: Model | None = None,
    max_new_tokens: int = 128,
    batch_size: int = 8,
) -> Recording:
    """Answers the prompts greedily, and keeps each batch in `out`. The same call resumes."""
    check_transformer(model)
    check_integer("max_new_tokens", max_new_tokens, 1)
    check_integer("batch_size", batch_size, 1)
    check_type("draft", draft, Model | None, "a model from specdec.load")
    if draft is not None:
        check_same_tokenizer(draft, model)
    layers = checked_layers(layers, model.config.layers)
    encoded = [inputs.encode(model, prompt, True) for prompt in inputs.as_list(prompts)[0]]
    turn = model.rereads_at or 0
    if any(len(prompt) < turn < len(prompt) + max_new_tokens for prompt in encoded):
        raise SpecdecError(
            f"At {turn:,} tokens {model.info.name} reads its text anew, which a recording cannot "
            "follow. Leave out the prompts whose answers could cross that length."
        )
    recorder = _AnswerRecorder((*layers, model.config.layers), max_new_tokens)
    identity = {
        "model": runs.identify(model),
        "draft": draft and draft.info.name,
        "prompts": digest(Example(prompt, []) for prompt in encoded),
        "recorded": [layers, max_new_tokens, batch_size],
    }
    parts = []
    with runs.claim(out, identity) as folder:
        for first in range(0, len(encoded), batch_size):
            path = folder / f"{first}.safetensors"
            if not path.exists():
                batch = encoded[first : first + batch_size]
                with atomic_write(path) as partial:
                    write_tensors(partial, _answer(model, draft, recorder, batch, first))
            parts.append(_read(path))
        runs.finish(folder)
    arrays: Any = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return Recording(layers, Signature.of(model), **arrays)


def record_taps(
    model: Transformer,
    examples: Sequence[Example],
    out: str | os.PathLike[str],
    taps: Iterable[int],
    *,
    batch_size: int = 8,
) -> list[Example]:
    """Reads each example once, and returns examples on which heads train without running `model`.

    The states after `taps` and after the last layer go to `out` in bfloat16, and are read from
    there for each batch. The same call resumes, and returns at once if it has finished.
    """
    check_transformer(model)
    check_examples(examples, model)
    check_integer("batch_size", batch_size, 1)
    layers = tuple(sorted({*checked_taps(taps, model), model.config.layers}))
    texts = [[*example.prompt, *example.answer] for example in examples]
    identity = {"model": runs.identify(model), "data": digest(examples)}
    stored: list[StoredTensor] = []
    with runs.claim(out, identity | {"taps": [layers, batch_size]}) as folder:
        for first in range(0, len(texts), batch_size):
            path, batch = folder / f"{first}.safetensors", texts[first : first + batch_size]
            if not path.exists():
                with atomic_write(path) as partial:
                    write_tensors(partial, _tap_texts(model, batch, layers))
            found = read_header(path)
            for i, text in enumerate(batch):
                shape = len(text), len(layers), model.config.width
                if getattr(found.get(str(i)), "shape", None) != shape:
                    raise damaged(path, f"it lacks the states of example {first + i + 1}")
                stored.append(found[str(i)])
        runs.finish(folder)
    source = Signature.of(model)
    return [
        TappedExample(each.prompt, each.answer, each.group, Recorded(layers, source, states))
        for each, states in zip(examples, stored, strict=True)
    ]


def checked_taps(taps: Iterable[int], model: Transformer) -> tuple[int, ...]:
    """Numbers of layers from 0 to all, in the order given."""
    if not isinstance(taps, Iterable) or not (taps := tuple(taps)):
        raise SpecdecError(f"taps must be a list of layer numbers, not {taps!r:.60}.")
    for tap in taps:
        check_integer("A tap", tap, 0, model.config.layers)
    return tuple(map(int, taps))


def _tap_texts(model: Model, texts: list[list[int]], taps: tuple[int, ...]) -> dict[str, Any]:
    lengths = np.array([len(text) for text in texts], np.int32)
    capacity = 1 << int(lengths.max() - 1).bit_length()  # Few shapes, so few compilations.
    tokens: Any = np.array([np.pad(text, (0, capacity - len(text))) for text in texts], np.int32)
    states = np.asarray(_prefilled(model, History(tokens, jnp.asarray(lengths)), taps))
    return {str(i): np.ascontiguousarray(states[i, :length]) for i, length in enumerate(lengths)}


@functools.partial(jax.jit, static_argnums=2)
def _prefilled(model: Model, history: History, taps: tuple[int, ...]) -> Float[Array, "B C K H"]:
    batch, capacity = history.tokens.shape
    cache = for_texts(
        model, model.init_cache(batch, capacity, chunk_size(capacity)), history.length
    )
    empty, zeros = empty_taps(model, cache, history, taps), jnp.zeros(batch, jnp.int32)
    _, kept = prefill(model, cache, history, zeros, history.length, empty)
    assert kept is not None
    return jnp.stack(kept.states, 3)[:, 0].astype(jnp.bfloat16)  # Some states overflow float16.


@pytree
class _AnswerRecorder(Recorder):
    """Its state is the answer's hidden states so far, and how many each row has."""

    def init(self, context: Context) -> State:
        batch, _, width = context.taps[0].shape
        states = jnp.zeros((batch, self.size, len(self.layers), width), jnp.uint16)
        return states, jnp.zeros_like(context.room)

    def observe(self, state: State, context: Context, review: Review) -> State:
        (kept, length), count = state, jnp.minimum(context.room, 1)
        # As bits, since the CPU would convert a whole float16 array for each write to it.
        states = unit_scale(jnp.stack(review.taps, 2)).astype(jnp.float16).view(jnp.uint16)
        return write_rows(kept, length, states, count), length + count

    def report(self, state: State) -> dict[str, Array]:
        return {"states": state[0]}


def _answer(
    model: Model, draft: Model | None, recorder: Recorder, prompts: list[list[int]], first: int
) -> dict[str, np.ndarray]:
    results = generate(
        model, prompts, drafter=recorder, max_new_tokens=recorder.size, batch_size=len(prompts)
    )
    rows = []
    for number, result in enumerate(results, first):
        row = {
            "states": result.stats.drafter["states"][: len(result.tokens)].view(np.float16),
            "tokens": np.array(result.tokens, np.int32),
            "answers": np.full(len(result.tokens), number, np.int32),
        }
        if draft is not None:
            drafted = predictions(fitted(draft, model), result.prompt_tokens, result.tokens)
            row |= {"proposed": drafted.top, "confidence": drafted.confidence}
        rows.append(row)
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise damaged(path, str(error)) from error
