"""Turns a prompt and its answer into the ids that the model would read and write."""

import os
from collections.abc import Mapping
from typing import Any

from specdec.contracts import Model
from specdec.errors import SpecdecError
from specdec.io.messages import Chat, checked_messages, text_of
from specdec.prompting import inputs
from specdec.text.tokenizer import turn_end

_LONGEST_OPENING = 8
"""The most tokens, such as `<think>`, that open a turn to be written but not a finished one."""


def encode_exchange(
    model: Model,
    prompt: inputs.Prompt,
    answer: str | Mapping[str, Any],
    chat: bool = True,
    chat_options: Mapping[str, Any] | None = None,
    label: str = "the example",
) -> tuple[list[int], list[int]]:
    """The ids of a prompt as `generate` encodes it, and of its answer with the end of the turn.

    Args:
        model: Gives the tokenizer, the chat template and the EOS ids.
        prompt: A string, or the messages before the answer.
        answer: Plain text, or the assistant's message, which may have tool calls and reasoning.
        chat: Whether a string gets the chat template.
        chat_options: The template's variables.
        label: What an error calls the pair.
    """
    asked = inputs.encode(model, prompt, chat, f"The prompt of {label}", chat_options)
    tokenizer = model.info.tokenizer
    if tokenizer is None:
        raise SpecdecError(f"{model.info.name} has no tokenizer.json, so it cannot read text.")
    is_chat = inputs.gets_template(model, prompt, chat)
    last = turn_end(model.info) if is_chat else next(iter(model.info.eos_ids), None)
    end = [] if last is None else [last]
    if isinstance(answer, Mapping):
        (message,) = checked_messages([answer])
        if message.get("tool_calls") or message.get("reasoning_content"):
            asked, written = _through_template(model, prompt, asked, message, chat_options, label)
            ends = (i for i, token in enumerate(written) if token in model.info.eos_ids)
            stop = next(ends, None)
            return asked, written + end if stop is None else written[: stop + 1]
        answer = text_of(message)
    if not isinstance(answer, str):
        raise SpecdecError(f"The answer of {label} must be a string, not {answer!r:.60}.")
    return asked, tokenizer.encode_answer(answer) + end


def _through_template(
    model: Model,
    prompt: Any,
    asked: list[int],
    answer: dict[str, Any],
    chat_options: Mapping[str, Any] | None,
    label: str,
) -> tuple[list[int], list[int]]:
    """Only the template knows how a tool call is written, so it renders the finished chat."""
    options = (prompt.options if isinstance(prompt, Chat) else {}) | {
        "add_generation_prompt": False
    }
    finished = Chat([*inputs.as_messages(prompt), answer], options)
    whole = inputs.encode(model, finished, True, f"The chat of {label}", chat_options)
    shared = len(os.path.commonprefix([asked, whole]))  # noqa: RUF071
    if len(asked) - shared > _LONGEST_OPENING:
        raise SpecdecError(
            f"The chat template rewrites the prompt of {label} once its answer follows, so the two "
            "cannot be told apart. Write the answer as plain text."
        )
    return whole[:shared], whole[shared:]
