"""Checks what a user passes to `generate`, and shapes it for the loop."""

import functools
import itertools
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from specdec.checkpoints.model_info import checkpoint_sampling, checkpoint_settings
from specdec.contracts import History, Model, Processor
from specdec.decoding.notices import say
from specdec.errors import PromptTooLong, SpecdecError, check_integer, check_switch
from specdec.io.audio import Audio, as_audio
from specdec.io.escaping import for_terminal
from specdec.io.messages import Chat, EncodedChat, checked_messages, checked_options, text_of
from specdec.prompting import sources
from specdec.text.syntax import Syntax
from specdec.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Audio | os.PathLike[str]

_KINDS = "a string, a list of token ids or a list of chat messages"
_MOST_CHARACTERS = 2**23
_SMALLEST_BUCKET = 256
_LARGEST_STEP = 512
_SEED_STRIDE = 0x9E3779B9  # Odd, so that 2**32 prompts get different seeds.


def without_array(value: Any) -> Any:
    """An array as lists of Python's numbers. Anything else stays as it is."""
    return value.tolist() if isinstance(value, np.ndarray | jax.Array) else value


def one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    """An option for each of `count` prompts, from one value for all or a list of them."""
    if not isinstance(value := without_array(value), list | tuple | range):
        return [value] * count
    if len(value) != count:
        raise SpecdecError(
            f"{name} has {len(value)} entries for {count} prompts. Pass one, or one a prompt."
        )
    return value


def as_list(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether the caller passed just one."""
    prompts = without_array(prompts)
    if _is_whole(prompts):
        return [prompts], True
    if not isinstance(prompts, list | tuple):
        raise SpecdecError(
            f"A prompt is {_KINDS}, and several go in a list. Got {type(prompts).__name__}."
        )
    if not prompts:
        raise SpecdecError(f"The prompt is an empty list. Pass {_KINDS}.")
    first = prompts[0]
    if _is_whole(first) or isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0:
        return list(prompts), False
    return [prompts], True


def _is_whole(prompt: Any) -> bool:
    return isinstance(prompt, str) or as_audio(prompt) is not None


def is_token_ids(prompt: Any) -> bool:
    is_listed = isinstance(prompt, list | tuple | np.ndarray | jax.Array) and len(prompt) > 0
    return is_listed and not isinstance(prompt[0], Mapping)


def labels_for(count: int) -> list[str]:
    """What messages call each of so many prompts."""
    return ["The prompt"] if count == 1 else [f"Prompt {i}" for i in range(count)]


def encode(
    model: Model,
    prompt: Any,
    chat: bool,
    label: str = "The prompt",
    chat_options: Mapping[str, Any] | None = None,
) -> list[int]:
    """The ids of one prompt, which leave room for at least one more.

    For a model with an encoder they are the decoder's, and carry the source.
    """
    check_switch("chat", chat)
    options = _options_of(prompt, chat_options)
    if options and sources.reads_audio(model):
        raise SpecdecError(f"chat_options are for a chat template, but {model.info.name} has none.")
    ids_of = functools.partial(_ids, model, chat=chat, label=label, options=options)
    return sources.encode(model, prompt, label, ids_of)


def encode_with_options(
    model: Model, prompt: Any, chat: bool, label: str, chat_options: Mapping[str, Any] | None
) -> list[int]:
    """`encode`, but a chat stays one, so that the answer to its ids is parsed too."""
    tokens = encode(model, prompt, chat, label, chat_options)
    if isinstance(prompt, EncodedChat):
        return EncodedChat(tokens, prompt.options)
    if model.has_encoder or is_token_ids(prompt) or not gets_template(model, prompt, chat):
        return tokens
    return EncodedChat(tokens, _options_of(prompt, chat_options))


def syntax_of(model: Model, tokens: list[int]) -> Syntax | None:
    tokenizer = model.info.tokenizer
    if isinstance(tokens, EncodedChat) and isinstance(tokenizer, Tokenizer):
        return tokenizer.syntax(tokens, tokens.options)
    return None


def _options_of(prompt: Any, chat_options: Mapping[str, Any] | None) -> dict[str, Any]:
    return checked_options(chat_options) | (prompt.options if isinstance(prompt, Chat) else {})


def _ids(model: Model, prompt: Any, chat: bool, label: str, options: dict[str, Any]) -> list[int]:
    prompt = without_array(prompt)
    if not isinstance(prompt, str | list | tuple):
        raise SpecdecError(f"{label} must be {_KINDS}, not {type(prompt).__name__}.")
    if not prompt:
        raise SpecdecError(f"{label} is empty. The model needs at least one token to continue.")
    is_text = isinstance(prompt, str) or isinstance(prompt[0], Mapping)
    tokens = _encode_text(model, prompt, chat, label, options) if is_text else prompt
    if len(tokens) == 0:
        raise SpecdecError(f"{label} has no tokens. The model needs at least one to continue.")
    if len(tokens) >= model.max_context:
        raise _too_long(model, label, f"{len(tokens):,} tokens")
    for token in tokens:
        check_integer(f"{label}: a token id of {model.info.name}", token, 0, model.vocab_size - 1)
    return [int(token) for token in tokens]


def _encode_text(
    model: Model, prompt: Any, chat: bool, label: str, options: dict[str, Any]
) -> list[int]:
    tokenizer = model.info.tokenizer
    if tokenizer is None:
        raise SpecdecError(
            f"{model.info.name} has no tokenizer.json, so it cannot read text. Pass token ids."
        )
    try:
        messages = checked_messages(as_messages(prompt))
    except SpecdecError as error:
        raise SpecdecError(f"{label} cannot be read. {error}") from None
    # Refused by its size alone, since tokenizing a huge text takes minutes and gigabytes.
    characters = sum(len(text_of(message)) for message in messages)
    if characters > model.max_context * tokenizer.longest_token:
        raise _too_long(model, label, f"{characters:,} characters")
    if characters > _MOST_CHARACTERS:
        raise PromptTooLong(
            f"{label} has {characters:,} characters, and the limit for text is "
            f"{_MOST_CHARACTERS:,}. Shorten it, or pass token ids."
        )
    if not gets_template(model, prompt, chat):
        if options:
            cause = "chat is off" if tokenizer.has_chat_template else f"{model.info.name} has none"
            raise SpecdecError(f"chat_options are for the chat template, but {cause}.")
        return tokenizer.encode(prompt)
    return tokenizer.encode_chat(messages, options)


def as_messages(prompt: Any) -> Any:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def gets_template(model: Model, prompt: Any, chat: bool) -> bool:
    """Whether a string or a list of messages goes through the chat template."""
    tokenizer = model.info.tokenizer
    return not isinstance(prompt, str) or bool(chat and tokenizer and tokenizer.has_chat_template)


def template_start(model: Model) -> list[int]:
    """What the chat template puts before a first message, such as a default system prompt."""
    tokenizer = model.info.tokenizer
    if tokenizer is None or not tokenizer.has_chat_template:
        return []
    try:
        first, second = (tokenizer.encode_chat(as_messages(text)) for text in "A1")
    except SpecdecError:  # The template wants more than that.
        return []
    return [
        a for a, _ in itertools.takewhile(lambda x: x[0] == x[1], zip(first, second, strict=False))
    ]


def _too_long(model: Model, label: str, size: str) -> SpecdecError:
    if model.has_encoder:
        return SpecdecError(
            f"{label} has {size}, but {model.info.name} reads fewer than {model.max_context:,} "
            "tokens. Shorten it, or split it into several prompts."
        )
    return PromptTooLong(
        f"{label} has {size}, but the context of {model.info.name} holds {model.max_context:,} "
        "tokens, the answer included. Shorten it."
    )


def seeds_for(seed: Any, count: int, first: int = 0) -> list[int]:
    """One seed a prompt. A single seed is the first prompt's, and the others follow from it."""
    seed = without_array(seed)
    if isinstance(seed, list | tuple | range):
        for each in one_each("seed", seed, count):
            check_integer("A seed", each, 0, 2**64 - 1)
        return [int(each) for each in seed]
    seed = secrets.randbits(32) if seed is None else seed
    check_integer("seed", seed, 0, 2**64 - 1)
    high, low = divmod(int(seed), 2**32)
    return [high * 2**32 + (low + i * _SEED_STRIDE) % 2**32 for i in range(first, first + count)]


def stop_strings(model: Model, stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(s and isinstance(s, str) for s in stops):
        raise SpecdecError(f"stop must be a string or a list of them, none empty: {stop!r:.80}.")
    if stops and model.info.tokenizer is None:
        raise SpecdecError(
            f"Stop strings need a tokenizer, which {model.info.name} lacks. Use eos_ids."
        )
    return tuple(stops)


def processors_for(model: Model, sampling: Any) -> tuple[Any, list[Processor]]:
    """`sampling_for`, and the processors that "checkpoint" brings, for a caller that runs them."""
    if isinstance(model, Model) and isinstance(sampling, str) and sampling == "checkpoint":
        return checkpoint_settings(model.info)
    return sampling_for(model, sampling), []


def sampling_for(model: Model, sampling: Any) -> Any:
    """Resolves "checkpoint". For None, which is greedy, mentions the checkpoint's settings."""
    if not isinstance(model, Model):
        return sampling
    if isinstance(sampling, str) and sampling == "checkpoint":
        return checkpoint_sampling(model.info)
    if sampling is None and model.info.sampling:
        settings = ", ".join(f"{name}={value!r:.20}" for name, value in model.info.sampling.items())
        _mention_sampling(for_terminal(model.info.name), settings)
    return sampling


@functools.lru_cache(maxsize=64)
def _mention_sampling(name: str, settings: str) -> None:
    """The cache makes it say each thing once."""
    say(
        f"Decoding greedily. {name} has sampling settings of its own ({settings}), which "
        'sampling="checkpoint" or --sampling=checkpoint uses.'
    )


def bucket(model: Model, tokens: int) -> int:
    """The capacity for a text this long. Calls with one capacity share a compilation."""
    doubled = max(_SMALLEST_BUCKET, 1 << (tokens - 1).bit_length())
    return min(doubled, -(-tokens // _LARGEST_STEP) * _LARGEST_STEP, model.max_context)


def stacked(texts: Sequence[Sequence[int]], capacity: int) -> History:
    """The texts as the rows of a history, with their sources."""
    tokens: Any = np.zeros((len(texts), capacity), np.int32)
    for row, text in enumerate(texts):
        tokens[row, : len(text)] = text
    lengths: Any = np.array([len(text) for text in texts], np.int32)
    return History(tokens, lengths, sources.stack(texts, capacity))
