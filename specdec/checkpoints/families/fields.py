"""Reads config.json field by field, and refuses what was left unread but matters."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from specdec.errors import SpecdecError, check_integer, check_number

_T = TypeVar("_T")

# Configs carry arbitrary metadata, so an unknown field is judged by the words in its name.
_ARITHMETIC = re.compile(
    r"rope|rotary|alibi|position_emb|window|sliding|softcap|clip_qkv|scal(e|ing|ar)|multiplier"
    r"|norm|bias|attention|attn|expert|activation|hidden_act|residual|head_dim|key_value_heads"
    r"|layer_types|per_layer|pruned_heads|is_encoder_decoder"
)
_BOOKKEEPING = re.compile(
    r"^_|^output_|^summary_|^init|drop|flash|implementation|checkpoint|reorder_and_upcast_attn"
    r"|loss|max_window_layers|_bias$"  # A bias that exists shows as a tensor.
)


class Fields:
    """A JSON object with typed access. An absent or null field gives the default."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        value = self._values.get(name)
        return default if value is None else value

    def peek(self, name: str) -> Any:
        """The value, without marking the field as read."""
        return self._values.get(name)

    def is_null(self, name: str) -> bool:
        """Whether the field is switched off, rather than left at its default."""
        return self.get(name) is None and name in self._values

    def size(self, name: str, default: int | None = None, low: int = 1, high: int = 2**30) -> int:
        value = self._required(name, default)
        check_integer(self._prefix + name, value, low, high)
        return value

    def number(self, name: str, default: float | None = None) -> float:
        """A number above zero."""
        value = self._required(name, default)
        check_number(self._prefix + name, value, 1e-30)
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.unsupported(name, "true or false")
        return value

    def choice(self, name: str, options: Mapping[str, _T], default: str | None = None) -> _T:
        value = self._required(name, default)
        if not isinstance(value, str) or value not in options:
            raise self.unsupported(name, "one of " + ", ".join(options))
        return options[value]

    def section(self, name: str) -> "Fields":
        values = self.get(name, {})
        if not isinstance(values, dict):
            raise self.unsupported(name, "an object")
        return Fields(values, f"{self._prefix}{name}.")

    def ignore(self, *names: str) -> None:
        """Marks fields that are known to have no effect."""
        self._read.update(names)

    def fill(self, **defaults: Any) -> None:
        """Sets the fields that the config leaves out."""
        self._values = {**defaults, **self._values}

    def unread(self) -> dict[str, Any]:
        """The fields that are set, and that nobody has read."""
        return {k: value for k, value in self._values.items() if value and k not in self._read}

    def refuse_unread(self, *, all_matter: bool = False) -> None:
        """Raises for a field that nobody read, if it is set and could change the logits."""
        for name, value in self.unread().items():
            if all_matter or (_ARITHMETIC.search(name) and not _BOOKKEEPING.search(name)):
                raise self._unknown(name, value)

    def refuse_all_but(self, inert: Callable[[str], object]) -> None:
        """Raises for any field that nobody read, even at false or 0, unless it is `inert`."""
        for name, value in self._values.items():
            if value is not None and name not in self._read and not inert(name):
                raise self._unknown(name, value)

    def _unknown(self, name: str, value: Any) -> SpecdecError:
        return SpecdecError(
            f"{self._prefix + name!r:.80} is {value!r:.80}, which specdec does not implement for "
            "this architecture. If it has no effect, delete it from a copy."
        )

    def unsupported(self, name: str, wanted: str) -> SpecdecError:
        value = self._values.get(name)
        return SpecdecError(f"{self._prefix}{name} must be {wanted}, not {value!r:.80}.")

    def _required(self, name: str, default: Any) -> Any:
        value = self.get(name, default)
        if value is None:
            raise SpecdecError(f"{self._prefix}{name} is missing. Restore it from the original.")
        return value
