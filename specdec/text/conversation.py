"""Takes a conversation from one turn to the next."""

from typing import Any

from specdec.contracts import ModelInfo
from specdec.errors import SpecdecError
from specdec.io.messages import Chat, text_of


def next_turn(info: ModelInfo, prompt: Any, answer: str, follow_up: str, chat: bool) -> Any:
    """The prompt in which the user has had `answer` to `prompt`, and says `follow_up`."""
    if isinstance(prompt, str):
        if not (chat and info.tokenizer and info.tokenizer.has_chat_template):
            return f"{prompt}{answer}\n\n{follow_up}"
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list):
        raise SpecdecError("Only a text can have several turns. Give each recording a record.")
    messages = list(prompt)
    if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        answer = text_of(messages.pop()) + answer
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": follow_up}]
    return Chat(messages, prompt.options) if isinstance(prompt, Chat) else messages
