"""Divides an answer into reasoning, content and tool calls as its tokens arrive."""

import collections
import contextlib
import re

from specdec.text.replies import Reply, ToolCall
from specdec.text.syntax import HARMONY, LLAMA, Syntax


def parser_for(syntax: Syntax) -> "ReplyParser":
    return (_Channels if syntax.calls is HARMONY else _Tags)(syntax)


class ReplyParser:
    """Finds the markers, and leaves their meaning to a subclass.

    A token is noted when it comes, and read once its text is known to be no stop string.
    """

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._markers = {token: marker for marker, token in syntax.ids.items()}
        self._spelled = [marker for marker in syntax.markers if marker not in syntax.ids]
        self._split = re.compile(f"({'|'.join(map(re.escape, self._spelled)) or '(?!)'})").split
        self._noted = collections.deque[tuple[str, str]]()
        """Texts, each with the marker that it stands for, if any."""
        self._released, self._held = 0, ""
        self._content, self._reasoning = _Part(trims=False), _Part(trims=True)
        self._calls: list[ToolCall] = []
        self._is_reasoning = False

    def note(self, token: int, text: str) -> None:
        marker = self._markers.get(token, "")
        shown = marker if text.endswith(marker) else ""
        self._noted.append((text.removesuffix(shown), ""))
        if marker:
            self._noted.append((shown, marker))

    def release(self, characters: int) -> Reply:
        """Reads so much more of the noted text, for one token. Returns what is newly certain."""
        was_reasoning = self._is_reasoning
        self._read_noted(characters)
        return self._taken(was_reasoning or self._is_reasoning)

    def finish(self, rest: str) -> Reply:
        """What is left when the answer ends with `rest`."""
        self._noted.append((rest, ""))  # Part of a character has never been noted.
        self._read_noted(len(rest))
        self._flush()
        self._on_end()
        self._content.keep_space()
        return self._taken(0)

    def _read_noted(self, characters: int) -> None:
        self._released += characters
        while self._noted and len(self._noted[0][0]) <= self._released:
            text, marker = self._noted.popleft()
            self._released -= len(text)
            if marker:
                self._flush()
                self._on_marker(marker, text)
            else:
                self._read(text)
        if self._noted and not self._noted[0][1]:
            text, count, self._released = self._noted[0][0], self._released, 0
            self._noted[0] = text[count:], ""
            self._read(text[:count])

    def _read(self, text: str) -> None:
        *parts, last = self._split(self._held + text)
        for before, marker in zip(parts[::2], parts[1::2], strict=True):
            self._on_text(before)
            self._on_marker(marker, marker)
        starts = (x[:n] for x in self._spelled for n in range(len(x)) if last.endswith(x[:n]))
        self._held = max(starts, key=len, default="")
        self._on_text(last.removesuffix(self._held))

    def _flush(self) -> None:
        held, self._held = self._held, ""
        self._on_text(held)

    def _taken(self, reasoning_tokens: int) -> Reply:
        calls, self._calls = tuple(self._calls), []
        return Reply(self._content.take(), self._reasoning.take(), calls, int(reasoning_tokens))

    def _add_calls(self, body: str, as_text: str, only_known: bool = False) -> None:
        syntax = self._syntax
        assert syntax.calls is not None
        with contextlib.suppress(ValueError, RecursionError):
            calls = syntax.calls.read(body, syntax.tools)
            if not only_known or all(call.name in syntax.tools for call in calls):
                self._calls += calls
                return self._content.divide()
        self._content.add(as_text)

    def _on_text(self, text: str) -> None:
        raise NotImplementedError

    def _on_marker(self, marker: str, shown: str) -> None:
        """`shown` is what the answer's text has of it, which for a special token is nothing."""
        raise NotImplementedError

    def _on_end(self) -> None:
        raise NotImplementedError


class _Part:
    """Content or reasoning. Space waits, since next to a tag it is only layout."""

    def __init__(self, trims: bool) -> None:
        self.has_words, self._trims, self._new, self._space = False, trims, "", ""

    def add(self, text: str) -> None:
        if words := text.rstrip():
            start = self._space + words
            self._new += start.lstrip() if self._trims and not self.has_words else start
            self.has_words, self._trims, self._space = True, False, ""
        self._space += text[len(words) :]

    def divide(self) -> None:
        """A call or the reasoning stands here."""
        self._trims = True

    def keep_space(self) -> None:
        self._new += "" if self._trims else self._space

    def take(self) -> str:
        new, self._new = self._new, ""
        return new


class _Tags(ReplyParser):
    """Reasoning comes between tags before any content, and calls anywhere after it."""

    def __init__(self, syntax: Syntax) -> None:
        super().__init__(syntax)
        self._is_reasoning = syntax.starts_in_reasoning
        self._label: str | None = None
        """The start of the reasoning, while that may be its label."""
        self._body: list[str] | None = None
        self._opening = ""

    def _on_text(self, text: str) -> None:
        thinking = self._syntax.thinking
        if thinking and self._label is not None:
            text = self._label + text
            self._label = text if thinking.label.startswith(text) else None
            text = text.removeprefix(thinking.label) if self._label is None else ""
        if self._is_reasoning:
            self._reasoning.add(text)
        elif self._body is not None:
            self._body.append(text)
        elif self._syntax.calls is LLAMA and self._starts_content(text, "{"):
            self._body, self._opening = [text], ""
        else:
            self._content.add(text)

    def _starts_content(self, text: str, start: str) -> bool:
        return not self._content.has_words and text.lstrip().startswith(start)

    def _on_marker(self, marker: str, shown: str) -> None:
        calls, thinking = self._syntax.calls, self._syntax.thinking
        if self._is_reasoning:
            if thinking and marker == thinking.closing:
                self._is_reasoning, self._label = False, None
                self._content.divide()
            else:
                self._on_text(shown)
        elif calls and marker == calls.opening:
            self._on_end()
            self._body, self._opening = [], marker
        elif calls and self._body is not None:
            if marker == calls.closing:
                self._on_end(marker)
            else:
                self._body.append(marker)
        elif thinking and marker == thinking.opening and not self._content.has_words:
            self._is_reasoning, self._label = True, ""
            self._content.divide()
        else:
            self._on_text(shown)

    def _on_end(self, closing: str = "") -> None:
        if self._body is not None:
            body, self._body = "".join(self._body), None
            self._add_calls(body, self._opening + body + closing, only_known=not self._opening)


class _Channels(ReplyParser):
    """gpt-oss writes several messages, each with a header that says what it is."""

    def __init__(self, syntax: Syntax) -> None:
        super().__init__(syntax)
        self._header, opened, _ = syntax.begun.partition("<|message|>")
        self._body: list[str] | None = None
        self._is_open = False
        if opened:
            self._on_marker(opened, "")

    def _on_text(self, text: str) -> None:
        if not self._is_open:
            self._header += text
        elif self._body is not None:
            self._body.append(text)
        else:
            (self._reasoning if self._is_reasoning else self._content).add(text)

    def _on_marker(self, marker: str, shown: str) -> None:
        if marker in ("<|end|>", "<|call|>", "<|return|>"):
            self._on_end()
        elif self._is_open:
            self._on_text(shown)
        elif marker != "<|message|>":
            self._header += marker
        else:
            self._is_open, self._body = True, [] if "to=" in self._header else None
            self._is_reasoning = self._body is None and "<|channel|>analysis" in self._header
            part = self._reasoning if self._is_reasoning else self._content
            if part.has_words and self._body is None:
                part.add("\n\n")

    def _on_end(self) -> None:
        if self._body is not None:
            body = "".join(self._body)
            self._add_calls(f"{self._header}<|message|>{body}", body)
        self._header, self._body, self._is_open, self._is_reasoning = "", None, False, False
