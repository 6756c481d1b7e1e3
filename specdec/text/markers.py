"""What a chat template does with a tokenizer's added tokens, found by rendering small chats."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers

from specdec.errors import SpecdecError
from specdec.io.messages import Message
from specdec.text.chat import render
from specdec.text.spellings import Escaper, unique_mark

_ANSWER = unique_mark()
_SYSTEM, _USER, _TOOL = ({"role": role, "content": "x"} for role in ("system", "user", "tool"))
_ASSISTANT = {"role": "assistant", "content": _ANSWER}
_FUNCTION = {"name": "f", "description": "x", "parameters": {"type": "object", "properties": {}}}
# SmolLM3's template takes "/no_think" out of the system prompt, which joins the text around it.
_DELETION = re.compile(r"""replace\(\s*["']([^"']+)["']\s*,\s*(?:""|'')\s*\)""")


class Markers:
    """The tokens that give a chat its structure: special ones, and added ones like `<think>`."""

    def __init__(
        self,
        added: Collection[tokenizers.AddedToken],
        templates: Mapping[str, str],
        named: Mapping[str, str],
    ) -> None:
        self._templates, self._named = templates, named
        self._deleted = _DELETION.findall("".join(templates.values()))
        self._special = {t.content for t in added if t.special and t.content.strip()}
        self._special |= {spelling for spelling in named.values() if spelling.strip()}
        # Other added tokens, such as runs of spaces, are ordinary vocabulary.
        bracketed = {t.content for t in added if re.fullmatch(r"<.+>|\[.+\]", t.content)}
        self._all = self._special | bracketed
        pairs = ({each, each.replace("/", "", 1)} for each in self._all if "/" in each[1:3])
        self._tags = {
            tag for pair in pairs if pair <= self._all - {*named.values()} for tag in pair
        }

    @functools.cached_property
    def turn_end(self) -> str | None:
        """The token that the template writes after the assistant's answer."""
        # A last answer can end otherwise than an earlier one, and it is the last that models write.
        for chat in ([_USER, _ASSISTANT], [_USER, _ASSISTANT, _USER]):
            after = self._rendered(chat).partition(_ANSWER)[2]
            while marker := self._leading(after):
                if marker not in self._tags:
                    return marker
                after = after.lstrip().removeprefix(marker)
        return None

    def is_formatted(self, text: str) -> bool:
        """Whether `text` looks as if it had been through the template already."""
        if not self._leading(text):
            return False
        bos = self._named.get("bos_token", "")
        before, _, after = self._rendered([_USER | {"content": _ANSWER}], True).partition(_ANSWER)
        opening, ending = self._leading(before.removeprefix(bos)), after.strip()
        text = text.lstrip().removeprefix(bos).strip()
        return bool((opening and text.startswith(opening)) or (ending and text.endswith(ending)))

    def escaped(self, message: Message) -> Message:
        escape = {"assistant": self.in_answers, "tool": self._in_tool_results}.get(message["role"])
        role = {"role": message["role"]} if message["role"].isidentifier() else {}
        return (escape or self.in_prompts)(message) | role

    @functools.cached_property
    def in_prompts(self) -> Escaper:
        return Escaper(self.reserved, self._deleted)

    @functools.cached_property
    def in_answers(self) -> Escaper:
        """Leaves the pairs of tags that models write themselves, as around their reasoning."""
        tools = [{"type": "function", "function": _FUNCTION}]
        chats = ([_USER], [_SYSTEM, _USER], [_USER, _TOOL])
        others = "".join(self._rendered(c, tools=t) for c in chats for t in (None, tools))
        return Escaper(self.reserved - {t for t in self._tags if t not in others}, self._deleted)

    @functools.cached_property
    def _in_tool_results(self) -> Escaper:
        """A tool's result is a stranger's text, so it cannot close a `<tool_response>` either."""
        written = self._within("".join(self._templates.values()))
        return Escaper(self.reserved | written, self._deleted)

    @functools.cached_property
    def reserved(self) -> set[str]:
        """The special tokens, and the markers of turns that the tokenizer does not call special."""
        chats = ([_USER, _ASSISTANT, _USER], [_SYSTEM, _USER, _ASSISTANT])
        return self._special | self._within("".join(map(self._rendered, chats))) - self._tags

    def _within(self, text: str) -> set[str]:
        return {marker for marker in self._all if marker in text}

    def _leading(self, text: str) -> str:
        return max(filter(text.lstrip().startswith, self._all), key=len, default="")

    def _rendered(self, chat: list[Message], opened: bool = False, **variables: Any) -> str:
        """Empty if the template refuses this chat, which says nothing about a user's."""
        template = self._templates.get("default", next(iter(self._templates.values()), ""))
        try:
            return render(template, chat, {**self._named, **variables}, opened)
        except SpecdecError:
            return ""
