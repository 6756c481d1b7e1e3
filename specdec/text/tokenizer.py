"""A checkpoint's tokenizer and chat template."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from specdec.contracts import ModelInfo
from specdec.errors import SpecdecError
from specdec.io.files import damaged, read_json, read_text
from specdec.io.messages import Message, checked_messages, checked_options, function_of, text_of
from specdec.text.chat import render_chat, variables_of
from specdec.text.histories import with_calls_in_content, with_reasoning_before_calls
from specdec.text.markers import Markers
from specdec.text.spellings import BREAK, EscapedEncoder
from specdec.text.syntax import HARMONY, HERMES, Syntax, call_format, thinking_of

NAMED_TEMPLATES = "additional_chat_templates"
_CONTROLS = ("chat_template", "add_generation_prompt", "continue_final_message")
_OPENING_TOKENS = 12
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """Implements `contracts.TextCodec`.

    Args:
        backend: Its truncation and padding are switched off.
        templates: Chat templates by name. "default" is used, or with tools "tool_use".
        special_tokens: What a template may refer to, such as `bos_token`.
    """

    folder: Path | None = None
    """Where it was read from."""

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
        for file in sorted((folder / NAMED_TEMPLATES).glob("*.jinja")):
            templates[file.stem] = read_text(file)
        tokenizer = cls(backend, templates, special_tokens)
        tokenizer.folder = folder.absolute()
        return tokenizer

    def save(self, folder: Path) -> None:
        """Writes the files that `from_folder` and transformers read."""
        templates = [{"name": name, "template": text} for name, text in self._templates.items()]
        settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        settings |= self._special_tokens | ({"chat_template": templates} if templates else {})
        (folder / "tokenizer.json").write_text(self._backend.to_str(), "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), "utf-8")

    def set_template(self, template: str) -> None:
        """Replaces all of the checkpoint's chat templates."""
        variables_of(template)  # Refuses bad syntax now.
        self._templates = {"default": template}
        vars(self).pop("_markers", None)

    def __repr__(self) -> str:
        return f"Tokenizer({self._backend.get_vocab_size():,} tokens)"

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates)

    @functools.cached_property
    def vocabulary(self) -> Mapping[str, int]:
        return self._backend.get_vocab(with_added_tokens=True)

    @property
    def added_ids(self) -> frozenset[int]:
        """The ids of the special, reserved and other tokens that were added to the learned ones."""
        return frozenset(self._backend.get_added_tokens_decoder())

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.vocabulary, sort_keys=True).encode()).hexdigest()

    @property
    def digest(self) -> str:
        """Unlike `fingerprint`, it changes with the chat templates too."""
        parts = self.fingerprint, self._templates, self._special_tokens
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @functools.cached_property
    def longest_token(self) -> int:
        return max(map(len, self.vocabulary), default=1)

    @property
    def turn_end(self) -> int | None:
        """The id with which the chat template ends the assistant's answer."""
        return self._id_of(self._markers.turn_end)

    @property
    def eos_id(self) -> int | None:
        return self._id_of(self._special_tokens.get("eos_token"))

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """Raw text, which may spell special tokens. A BOS or EOS that it has is not added again."""
        with _encoding(text):
            # Unlike `encode`, this lets other threads run.
            (found,) = self._backend.encode_batch([text], add_special_tokens=special_tokens)
        ids, sources = found.ids, found.sequence_ids
        if not special_tokens or 0 not in sources:
            return ids
        first, end = sources.index(0), len(ids) - sources[::-1].index(0)
        before, own, after = ids[:first], ids[first:end], ids[end:]
        return before * (own[:first] != before) + own + after * (own[-len(after) :] != after)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids of a conversation. Only the template can write special tokens."""
        chat, options = checked_messages(messages), checked_options(options)
        template = self._template(options)
        self._check_mistakes(chat, options)
        calls, needs_text = call_format(template), _needs_calls_as_text(template)
        if calls is HARMONY and options.get("tools"):  # Its template fails without a description.
            functions = ({"description": "", **function_of(tool)} for tool in options["tools"])
            options["tools"] = [{"type": "function", "function": each} for each in functions]

        def escaped(message: Message) -> Message:
            message = self._markers.escaped(message)
            return with_calls_in_content(message) if needs_text else message

        try:
            variables = self._special_tokens | {
                name: self._markers.in_prompts(value)
                for name, value in options.items()
                if name not in self._special_tokens or value != self._special_tokens[name]
            }
            text = render_chat(template, calls.history(chat) if calls else chat, variables, escaped)
        except RecursionError:
            raise SpecdecError("The messages or chat_options are nested too deeply.") from None
        return self._encode_escaped(with_reasoning_before_calls(text, "</think>" in template))

    def ignored_by_template(self, chat: Sequence[Message], options: Mapping[str, Any]) -> list[str]:
        """The variables in `options` that the chat template never reads, and "tool_calls" too."""
        given = {name for name, value in options.items() if value not in (None, [])}
        template = self._template(options)
        unread = given - {*_CONTROLS} - variables_of(template)
        shows_calls = "tool_calls" in template or _needs_calls_as_text(template)
        if not shows_calls and any(message.get("tool_calls") for message in chat):
            unread.add("tool_calls")
        return sorted(unread)

    def syntax(self, prompt: Sequence[int], options: Mapping[str, Any]) -> Syntax | None:
        """For the answer to an encoded chat. None if that can only be words."""
        template = self._template(options)
        functions = map(function_of, options.get("tools") or ())
        tools = {str(function.get("name")): function.get("parameters") for function in functions}
        calls, thinking = call_format(template), thinking_of(template)
        if not tools and calls is not HARMONY:
            calls = None
        if not (calls or thinking):
            return None
        syntax = Syntax(calls, thinking, tools)
        ids = {x: token for x in syntax.markers if (token := self._id_of(x)) is not None}
        # Earlier turns may have the tags too, even unclosed ones from a user.
        bounds = set(map(self._id_of, self._markers.reserved - (ids.keys() - {"<|start|>"})))
        starts = (i for i in range(len(prompt), 0, -1) if prompt[i - 1] in bounds)
        begun = self.decode(prompt[next(starts, -_OPENING_TOKENS) :], skip_special_tokens=False)
        return dataclasses.replace(syntax, ids=ids, begun=begun)

    def encode_answer(self, text: str) -> list[int]:
        """The ids of the assistant's words, in which nothing can end the turn."""
        with _encoding(text):
            return self._encode_escaped(self._markers.in_answers(text))

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        # The library skips ids that it lacks, but only if they fit its integer type.
        ids = [token for token in map(int, tokens) if 0 <= token < 2**32]
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def decode_stream(self, skip_special_tokens: bool) -> Callable[[int], str | None]:
        """Takes one id after another, and returns their text whenever a character ends."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=skip_special_tokens)
        return functools.partial(stream.step, self._backend)

    def spelling(self, token: int) -> str:
        """A token's entry in the vocabulary, or nothing if there is none."""
        return self._backend.id_to_token(token) or ""

    @functools.cached_property
    def _markers(self) -> Markers:
        added = self._backend.get_added_tokens_decoder().values()
        return Markers(added, self._templates, self._special_tokens)

    @functools.cached_property
    def _escaped_encoder(self) -> EscapedEncoder:
        return EscapedEncoder(self._backend)

    def _id_of(self, spelling: str | None) -> int | None:
        return self._backend.token_to_id(spelling) if spelling else None

    def _encode_escaped(self, text: str) -> list[int]:
        """Adds no BOS, since a template writes its own."""
        if BREAK not in text:
            return self.encode(text, special_tokens=False)
        with _encoding(text):
            return self._escaped_encoder.encode(text)

    def _template(self, options: Mapping[str, Any]) -> str:
        has_tools = options.get("tools") is not None and "tool_use" in self._templates
        name = options.get("chat_template") or ("tool_use" if has_tools else "default")
        if isinstance(name, str) and name in self._templates:
            return self._templates[name]
        if not self._templates:
            raise SpecdecError(
                "This model has no default chat template. Pass plain text with chat=False, or put "
                "a chat_template.jinja in the model's folder."
            )
        raise SpecdecError(
            f"This model has no {name!s:.40} chat template, only {list(self._templates)}. Name one "
            "as chat_template in chat_options."
        )

    def _check_mistakes(self, chat: list[Message], options: Mapping[str, Any]) -> None:
        if unread := self.ignored_by_template(chat, options):
            known = variables_of(self._template(options)) - {"messages", *self._special_tokens}
            raise SpecdecError(
                f"The model's chat template ignores {' and '.join(map(repr, unread)):.200}. Leave "
                f"that out. Its variables are: {', '.join(sorted(known)) or 'none'}."
            )
        if chat[-1]["role"] == "user" and self._markers.is_formatted(text_of(chat[-1])):
            warnings.warn(
                "A prompt seems to have the chat template's markers already. They are read as the "
                "user's plain text. To keep them as markers, pass chat=False or --nochat.",
                stacklevel=1,
            )


@contextlib.contextmanager
def _encoding(text: Any) -> Iterator[None]:
    """Refuses a text that cannot be tokenized, beforehand or when the library fails."""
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
        yield
    except SpecdecError:
        raise
    except Exception as error:  # Such as a word outside a vocabulary with no unknown token.
        raise SpecdecError(
            f"The tokenizer cannot encode this text ({error}). Change it, or pass token ids."
        ) from error


def _needs_calls_as_text(template: str) -> bool:
    return "tool_calls" not in template and call_format(template) is HERMES


def turn_end(info: ModelInfo) -> int | None:
    """The id that ends an answer in a chat: the template's if it is an EOS, else the first EOS."""
    own = info.tokenizer.turn_end if info.tokenizer else None
    return own if own in info.eos_ids else next(iter(info.eos_ids), None)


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
