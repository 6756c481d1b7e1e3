"""An answer in a chat, divided into its reasoning, its words and its tool calls."""

import dataclasses
import json
import secrets
import string
from collections.abc import Sequence
from typing import Any


def _new_id() -> str:
    """Nine letters and digits, since Mistral's templates take no other."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A call that the model asks for.

    Attributes:
        name: The function. Without a constraint, the model may have made it up.
        arguments: A JSON object.
        id: What the message with the tool's result gives as `tool_call_id`.
    """

    name: str
    arguments: dict[str, Any]
    id: str = dataclasses.field(default_factory=_new_id, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """As in OpenAI's API, where the arguments are JSON text."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclasses.dataclass(frozen=True)
class Reply:
    """An answer as a message, or what one piece of a stream adds to it.

    Attributes:
        content: The words for the user. A call that is malformed or cut off stays here as text.
        reasoning: What the model thought first, without its tags.
        tool_calls: In a stream, each comes whole, with the piece that completes it.
        reasoning_tokens: How many tokens the reasoning took.
    """

    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning_tokens: int = dataclasses.field(default=0, compare=False)

    @classmethod
    def joined(cls, parts: Sequence["Reply"]) -> "Reply":
        """What the pieces of a stream add up to."""
        return cls(
            "".join(part.content for part in parts),
            "".join(part.reasoning for part in parts),
            tuple(call for part in parts for call in part.tool_calls),
            sum(part.reasoning_tokens for part in parts),
        )

    def to_dict(self) -> dict[str, Any]:
        """The assistant's message as in OpenAI's API, which can go back into a chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            calls = [call.to_dict() for call in self.tool_calls]
            message |= {"content": self.content or None, "tool_calls": calls}
        return message
