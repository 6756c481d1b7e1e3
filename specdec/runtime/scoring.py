"""What a model would have predicted at each token of a given text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specdec.contracts import History, Model, Processors
from specdec.decoding import compiling
from specdec.decoding import top_logprobs as tops
from specdec.decoding.decode import check_plugin, staged
from specdec.decoding.loop import by_row
from specdec.decoding.scoring import score_text
from specdec.errors import SpecdecError, check_integer, check_type
from specdec.models.encoder import refuse_encoder
from specdec.prompting import inputs, sources
from specdec.results import Score
from specdec.runtime.request import Options, SamplingOption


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
    sampling: SamplingOption = None,
    processors: Sequence[Any] | None = None,
    eos_ids: Sequence[int] | None = None,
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
        sampling: As in `generate`. With it or `processors`, the score has `sampled_logprobs`.
        processors: As in `generate`.
        eos_ids: As in `generate`, for the processors that ban or allow the end.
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
    settings, prepared = None, []
    if sampling is not None or processors is not None:
        given: Any = {"eos_ids": eos_ids, "chat": chat, "chat_options": chat_options}
        (request,) = Options(sampling, processors=processors, **given).requests(target, [prompt])
        settings, prepared = by_row(request.sampling, 1), [request.processors]
    stages, _anchors = staged(prepared)
    width = tops.width([top_logprobs])
    logprobs, greedy, sampled, top = _scored(target, before, tokens, width, settings, stages)
    if np.isnan(logprobs).any():
        raise SpecdecError(
            f"{target.info.name} gave NaN or infinite logits. Check its weights, or load it with "
            "dtype='float32'."
        )
    listed = tops.listed(top[0], top[1], top_logprobs) if top_logprobs else None
    drawn = None if sampled is None else sampled.tolist()
    return Score(tokens, before, logprobs.tolist(), greedy.tolist() == tokens, listed, drawn)


def _continuation(model: Model, given: Any, before: list[int], prompt: str | None) -> list[int]:
    """Its ids. `prompt` is the text of `before`, if that is raw text."""
    tokens = inputs.without_array(given)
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
    logprobs, greedy, _, (_, likeliest) = _scored(model, prompt, answer, 1, None, Processors())
    return Predictions(greedy, np.exp(likeliest[:, 0]), logprobs)


def _scored(model: Model, prompt: Sequence[int], answer: Sequence[int], *settings: Any) -> Any:
    """What `score_text` finds with these settings, on the host and for the answer alone."""
    text = as_history(model, sources.continued(prompt, answer))
    compiling.make_room()
    with compiling.announced():
        found = score_text(model, text, len(prompt), len(prompt) + len(answer), *settings)
    return jax.tree.map(lambda values: values[: len(answer)], jax.device_get(found))


def as_history(model: Model, text: Sequence[int]) -> History:
    size = max(len(text), sources.text_length(text))
    capacity = max(inputs.bucket(model, size), size)
    return inputs.stacked([text], capacity)
