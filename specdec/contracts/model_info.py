"""What the host knows about a model: its name, its tokenizer and its own settings."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from specdec.errors import SpecdecError


class TextCodec(Protocol):
    """A tokenizer with its chat template: `text.tokenizer.Tokenizer`, for the layers below it."""

    @property
    def has_chat_template(self) -> bool:
        """Whether `encode_chat` has a template to apply."""

    @property
    def vocabulary(self) -> Mapping[str, int]:
        """Every token's id, added tokens included."""

    @property
    def added_ids(self) -> frozenset[int]:
        """The ids of the special, reserved and other tokens that were added to the learned ones."""

    @property
    def fingerprint(self) -> str:
        """A hex digest of `vocabulary`."""

    @property
    def longest_token(self) -> int:
        """The most characters that one token stands for."""

    @property
    def turn_end(self) -> int | None:
        """The id with which the chat template ends the assistant's answer."""

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """The ids of raw text, with the tokenizer's own BOS unless `special_tokens` is off."""

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids of a conversation, ending where the assistant's answer starts."""

    def encode_answer(self, text: str) -> list[int]:
        """The ids of the assistant's words, in which nothing can end the turn."""

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """The text of `tokens`. Unknown ids give none."""

    def decode_stream(self, skip_special_tokens: bool) -> Callable[[int], str | None]:
        """Takes one id after another, and returns their text whenever a character ends."""

    def spelling(self, token: int) -> str:
        """A token's entry in the vocabulary, or nothing if there is none."""

    def save(self, folder: Path) -> None:
        """Writes the tokenizer's files, as a checkpoint has them."""


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """What the host knows about a model.

    All instances compare equal, so that as a static field it never causes a compilation. For the
    same reason, traced code must not read it.
    """

    name: str = dataclasses.field(default="model", compare=False)
    """What messages and reports call the model."""
    tokenizer: TextCodec | None = dataclasses.field(default=None, compare=False)
    """Without one, prompts must be token ids and results have no text."""
    eos_ids: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    """The tokens that end an answer, unless the caller gives others."""
    folder: str | None = dataclasses.field(default=None, compare=False)
    """Where its config and tokenizer lie, if it came from a checkpoint."""
    sampling: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False)
    """The sampling settings in its generation_config.json, which `sampling="checkpoint"` uses."""
    config: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)
    """The content of its config.json, whose family names the tensors for `with_arrays`."""

    def __post_init__(self) -> None:
        if self.tokenizer is not None and not hasattr(self.tokenizer, "decode_stream"):
            raise SpecdecError(
                f"A {type(self.tokenizer).__name__} cannot be a model's tokenizer. Wrap a "
                "tokenizers.Tokenizer in specdec.text.tokenizer.Tokenizer, or pass token ids."
            )
