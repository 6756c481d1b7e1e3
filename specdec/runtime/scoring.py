"""What a model would have predicted at each token of a given text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.contracts import History, Model, Nodes
from specdec.contracts.model import for_texts
from specdec.decoding import compiling
from specdec.decoding import top_logprobs as tops
from specdec.decoding.decode import check_plugin
from specdec.decoding.prefill import chunk_size, conditioned, prefill
from specdec.errors import SpecdecError, check_integer, check_type
from specdec.models.encoder import refuse_encoder
from specdec.ops.reductions import at_token, first_argmax, log_normalizer
from specdec.results import Score
from specdec.runtime import inputs, sources

_BLOCK = 32


class Predictions(NamedTuple):
    """At each position of an answer: the top token, its probability, the real token's logprob."""

    top: np.ndarray
    confidence: np.ndarray
    logprobs: np.ndarray


def score(
    target: Model,
    prompt: inputs.Prompt,
    continuation: str | Sequence[int],
    *,
    top_logprobs: int = 0,
    chat: bool = True,
    chat_options: Mapping[str, Any] | None = None,
) -> Score:
    """The log-probabilities of a given continuation, which are those that `generate` reports.

    Args:
        target: The model that scores.
        prompt: One prompt, as in `generate`.
        continuation: Token ids or text. No EOS is added. After a string without a chat template,
            text has the tokens that it has in the whole, if the prompt's tokens stay the same.
        top_logprobs: How many of the likeliest tokens to report at each position.
        chat: Whether a string prompt gets the model's chat template, if it has one.
        chat_options: Variables of the chat template.
    """
    check_plugin("target", target, Model, "specdec.load(name)")
    refuse_encoder(target, "Scoring text")
    tops.check(top_logprobs, target)
    before = inputs.encode(target, prompt, chat, chat_options=chat_options)
    is_raw = not inputs.gets_template(target, prompt, chat) if isinstance(prompt, str) else False
    tokens = _continuation(target, continuation, before, str(prompt) if is_raw else None)
    text, width = as_history(target, [*before, *tokens]), tops.width([top_logprobs])
    compiling.make_room()
    with compiling.announced():
        found = _score(target, text, len(before), len(before) + len(tokens), width)
    logprobs, greedy, *top = (values[: len(tokens)] for values in jax.device_get(found))
    if np.isnan(logprobs).any():
        raise SpecdecError(
            f"{target.info.name} gave NaN or infinite logits. Check its weights, or load it with "
            "dtype='float32'."
        )
    listed = tops.listed(top[0], top[1], top_logprobs) if top_logprobs else None
    return Score(tokens, before, logprobs.tolist(), greedy.tolist() == tokens, listed)


def _continuation(model: Model, given: Any, before: list[int], prompt: str | None) -> list[int]:
    """Its ids. `prompt` is the text of `before`, if that is raw text."""
    tokens = given.tolist() if isinstance(given, np.ndarray | jax.Array) else given
    check_type("The continuation", tokens, str | list | tuple, "a string or a list of token ids")
    room = model.max_context - len(before)
    too_long = SpecdecError(
        f"After the prompt, the context of {model.info.name} has room for {room:,} tokens, and the "
        "continuation has more. Shorten one of them."
    )
    if isinstance(tokens, str):
        if (tokenizer := model.info.tokenizer) is None:
            raise SpecdecError(f"{model.info.name} has no tokenizer.json. Pass token ids.")
        if len(tokens) > room * tokenizer.longest_token:
            raise too_long
        # Alone, the text would get a leading space from SentencePiece.
        whole = [] if prompt is None else tokenizer.encode(prompt + tokens)
        is_split = whole[: len(before)] == before
        tokens = (
            whole[len(before) :] if is_split else tokenizer.encode(tokens, special_tokens=False)
        )
    if len(tokens) > room:
        raise too_long
    for token in tokens:
        check_integer("A token id of the continuation", token, 0, model.vocab_size - 1)
    return [int(token) for token in tokens]


def predictions(model: Model, prompt: Sequence[int], answer: Sequence[int]) -> Predictions:
    text = as_history(model, sources.continued(prompt, answer))
    compiling.make_room()
    with compiling.announced():
        found = jax.device_get(_predict(model, text, len(prompt), len(prompt) + len(answer)))
    return Predictions(*(values[: len(answer)] for values in found))


def as_history(model: Model, text: Sequence[int]) -> History:
    size = max(len(text), sources.text_length(text))
    capacity = max(inputs.bucket(model, size), size)
    return inputs.stacked([text], capacity)


def summarize_logits(
    model: Model,
    text: History,
    first: int,
    stop: int,
    summarize: Callable[[Float[Array, "T V"], Int[Array, " T"]], Any],
    size: int,
) -> Any:
    """`summarize(logits, positions)` for the tokens from `first` to `stop` of a one-row text.

    It runs under `jit`, a block at a time, and returns arrays of `size` entries from `first` on.
    """
    capacity, one = text.tokens.shape[1], jnp.ones(1, jnp.int32)
    steps = jnp.arange(_BLOCK)

    def part(found: Any, begin: Any, end: Any) -> Any:
        def read(carry: tuple) -> tuple:
            position, cache, found = carry
            tokens = jnp.clip(text.window(position - one, _BLOCK), 0, model.vocab_size - 1)
            nodes = Nodes.chain(tokens, position - one, one * jnp.minimum(end - position, _BLOCK))
            scores, cache = model.extend(cache, nodes)
            news = summarize(scores.logits[0].astype(jnp.float32), position + steps)
            places = position - first + steps
            found = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), found, news)
            return position + _BLOCK, model.commit(cache, nodes.count), found

        cache = model.init_cache(1, capacity, max(chunk_size(capacity), _BLOCK))
        cache = conditioned(model, for_texts(model, cache, begin * one, begin - first), text.source)
        # The logits for position `p` come from the token at `p - 1`, so reading starts one earlier.
        cache, _ = prefill(model, cache, text, jnp.zeros_like(one), (begin < end) * (begin - one))
        return lax.while_loop(lambda carry: carry[0] < end, read, (begin, cache, found))[2]

    shapes = jax.eval_shape(summarize, jnp.zeros((_BLOCK, model.vocab_size), jnp.float32), steps)
    empty = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), shapes)
    if (model.rereads_at or capacity) >= capacity:
        return part(empty, first, stop)
    turn = jnp.clip(model.rereads_at, first, stop)
    return part(part(empty, first, turn), turn, stop)


@jax.jit(static_argnums=4)
def _score(model: Model, text: History, first: int, stop: int, width: int) -> tuple[Array, ...]:
    def summarize(logits: Array, positions: Array) -> tuple[Array, ...]:
        logprobs = at_token(logits, text.tokens[0, positions]) - log_normalizer(logits)
        return logprobs, first_argmax(logits), *(tops.likeliest(logits, width) if width else ())

    return summarize_logits(model, text, first, stop, summarize, text.tokens.shape[1])


@jax.jit
def _predict(model: Model, text: History, first: int, stop: int) -> tuple[Array, ...]:
    def summarize(logits: Array, positions: Array) -> tuple[Array, ...]:
        logs, real = jax.nn.log_softmax(logits), text.tokens[0, positions]
        return logs.argmax(-1), jnp.exp(logs.max(-1)), at_token(logs, real)

    return summarize_logits(model, text, first, stop, summarize, text.tokens.shape[1])
