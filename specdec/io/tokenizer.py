"""A checkpoint's tokenizer and chat template."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from specdec.errors import SpecdecError
from specdec.io.chat import render_chat
from specdec.io.files import damaged, read_json, read_text

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """Implements `contracts.TextCodec`.

    Args:
        backend: Its truncation and padding are switched off.
        templates: Chat templates by name. The one called "default" is used.
        special_tokens: What a template may refer to, such as `bos_token`.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        templates: Mapping[str, str] | None = None,
        special_tokens: Mapping[str, str] | None = None,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._templates = dict(templates or {})
        self._special_tokens = dict(special_tokens or {})

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer | None":
        """None if the folder has no tokenizer.json."""
        path, settings_path = folder / "tokenizer.json", folder / "tokenizer_config.json"
        if not path.exists():
            return None
        text = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more specific.
            raise damaged(path, error) from error
        settings = read_json(settings_path)
        legacy = read_json(folder / "special_tokens_map.json")
        # The older file has the last word only in checkpoints from before added_tokens_decoder.
        named = legacy | settings if "added_tokens_decoder" in settings else settings | legacy
        try:
            special_tokens = _special_tokens(named)
            _add_tokens(backend, settings.get("added_tokens_decoder") or {}, special_tokens)
            templates = _inline_templates(settings.get("chat_template"))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            reason = f"its tokens or its chat template are malformed ({error!r})"
            raise damaged(settings_path, reason) from error
        if (folder / "chat_template.jinja").exists():
            templates = {"default": read_text(folder / "chat_template.jinja")}
        return cls(backend, templates, special_tokens)

    def save(self, folder: Path) -> None:
        """Writes the files that `from_folder` and transformers read."""
        templates = [{"name": name, "template": text} for name, text in self._templates.items()]
        settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        settings |= self._special_tokens | ({"chat_template": templates} if templates else {})
        (folder / "tokenizer.json").write_text(self._backend.to_str(), "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), "utf-8")

    def __repr__(self) -> str:
        return f"Tokenizer({self._backend.get_vocab_size():,} tokens)"

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates)

    @functools.cached_property
    def vocabulary(self) -> Mapping[str, int]:
        return self._backend.get_vocab(with_added_tokens=True)

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.vocabulary, sort_keys=True).encode()).hexdigest()

    @functools.cached_property
    def longest_token(self) -> int:
        return max(map(len, self.vocabulary), default=1)

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise SpecdecError(f"Only a string can be tokenized, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecdecError(
                f"The text has a lone surrogate, {text[error.start]!a}, at character "
                f"{error.start:,}. It was probably decoded wrongly: supply it as valid UTF-8."
            ) from error
        try:
            return self._backend.encode(text, add_special_tokens=special_tokens).ids
        except Exception as error:  # Such as a word outside a vocabulary with no unknown token.
            raise SpecdecError(
                f"The tokenizer cannot encode this text ({error}). Change it, or pass token ids."
            ) from error

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if "default" not in self._templates:
            others = f", only {list(self._templates)}" if self._templates else ""
            raise SpecdecError(
                f"This model has no default chat template{others}. Pass plain text with "
                "chat=False, or put a chat_template.jinja in the model's folder."
            )
        text = render_chat(self._templates["default"], messages, self._special_tokens)
        # The template writes its own BOS.
        return self.encode(text, special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        # The library skips ids that it lacks, but only if they fit its integer type.
        ids = [token for token in map(int, tokens) if 0 <= token < 2**32]
        return self._backend.decode(ids, skip_special_tokens=True)


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: token if isinstance(token, str) else token["content"]
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _add_tokens(
    backend: tokenizers.Tokenizer, by_id: Mapping[str, Any], special_tokens: Mapping[str, str]
) -> None:
    """Adds the tokens that tokenizer_config.json declares and tokenizer.json does not."""
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    for key in sorted(by_id, key=int):
        entry = by_id[key]
        if entry["content"] not in added:
            options = {name: entry[name] for name in _TOKEN_OPTIONS if name in entry}
            backend.add_tokens([tokenizers.AddedToken(entry["content"], **options)])
            added.add(entry["content"])
    backend.add_special_tokens([t for t in special_tokens.values() if t and t not in added])


def _inline_templates(entry: Any) -> dict[str, str]:
    if not entry:
        return {}
    if isinstance(entry, str):
        return {"default": entry}
    return entry if isinstance(entry, dict) else {item["name"]: item["template"] for item in entry}
