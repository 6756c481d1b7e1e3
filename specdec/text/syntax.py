"""How each family writes tool calls and reasoning. The chat template tells which applies."""

import dataclasses
from collections.abc import Callable, Mapping

from specdec.io.messages import Message
from specdec.text import call_bodies, histories
from specdec.text.call_bodies import Tools
from specdec.text.replies import ToolCall


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """One way to write a call.

    Attributes:
        signs: Texts that the template has, if this is its format.
        closing: Without one, a call ends with the answer or at the next opening.
        inner: Markers that may be special tokens inside a call.
        history: Adapts earlier calls to the template.
    """

    name: str
    signs: tuple[str, ...]
    opening: str
    closing: str
    read: Callable[[str, Tools], list[ToolCall]]
    inner: tuple[str, ...] = ()
    history: Callable[[list[Message]], list[Message]] = list


_TAGS = "<tool_call>", "</tool_call>"
_MISTRAL = "[TOOL_CALLS]"
QWEN_XML = CallFormat("Qwen's XML", (_TAGS[0], "<function="), *_TAGS, call_bodies.xml)
HERMES = CallFormat("<tool_call> with JSON", _TAGS, *_TAGS, call_bodies.json_objects)
MISTRAL = CallFormat(
    "Mistral's [ARGS]",
    (_MISTRAL, "[ARGS]"),
    _MISTRAL,
    "",
    call_bodies.name_then_json,
    ("[ARGS]", "[CALL_ID]"),
    histories.for_mistral,
)
MISTRAL_LIST = CallFormat(
    "Mistral's list", (_MISTRAL,), _MISTRAL, "", call_bodies.json_objects, (), histories.for_mistral
)
LLAMA = CallFormat(
    "Llama 3's JSON",
    ("<|start_header_id|>", "ipython"),
    "<|python_tag|>",  # Mostly left out: an answer that starts with a brace may be a call too.
    "",
    call_bodies.json_objects,
    history=histories.one_call_each,
)
GEMMA = CallFormat(
    "Gemma 4's",
    ("<|tool_call>",),
    "<|tool_call>",
    "<tool_call|>",
    call_bodies.gemma,
    (call_bodies.GEMMA_QUOTE,),
)
HARMONY = CallFormat(
    "gpt-oss's channels",
    ("<|channel|>", "<|message|>"),
    "<|channel|>",
    "<|end|>",
    call_bodies.harmony,
    ("<|start|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"),
    histories.for_harmony,
)
_CALL_FORMATS = (HARMONY, GEMMA, QWEN_XML, HERMES, MISTRAL, MISTRAL_LIST, LLAMA)


@dataclasses.dataclass(frozen=True)
class Thinking:
    """The tags around reasoning. `label` follows the opening, and is no part of the reasoning."""

    opening: str
    closing: str
    label: str = ""


_THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>", "<channel|>", "thought\n"),
)


def call_format(template: str) -> CallFormat | None:
    return next((x for x in _CALL_FORMATS if all(sign in template for sign in x.signs)), None)


def thinking_of(template: str) -> Thinking | None:
    return next((x for x in _THINKING if x.opening in template or x.closing in template), None)


@dataclasses.dataclass(frozen=True)
class Syntax:
    """What the answer to one prompt may hold besides words.

    Attributes:
        ids: The markers that are tokens. Text that only spells one of these is text.
        begun: The part of the assistant's turn that is in the prompt.
    """

    calls: CallFormat | None
    thinking: Thinking | None
    tools: Tools
    ids: Mapping[str, int] = dataclasses.field(default_factory=dict)
    begun: str = ""

    @property
    def markers(self) -> list[str]:
        calls, thinking = self.calls, self.thinking
        found = [calls.opening, calls.closing, *calls.inner] if calls else []
        found += [thinking.opening, thinking.closing] if thinking else []
        return list(filter(None, found))

    @property
    def starts_in_reasoning(self) -> bool:
        tags = self.thinking
        return tags is not None and self.begun.rfind(tags.opening) > self.begun.rfind(tags.closing)
