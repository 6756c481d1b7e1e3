"""How a head's checkpoint is recognised, read and written."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from specdec.checkpoints.blueprint import Tensors, strip_names
from specdec.checkpoints.export import declared_layout, take_apart, write_tensors
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.naming import Naming, TransformerBlueprint
from specdec.checkpoints.hub import CONFIG
from specdec.checkpoints.tensors import SINGLE, StoredTensor
from specdec.contracts import Model, ModelInfo
from specdec.errors import SpecdecError
from specdec.models.heads import DraftHead, Signature
from specdec.models.precision import Precision
from specdec.storage.atomic import write_json

_SIGNATURE = "specdec_trained_for"
_INTEGERS = {"I64": "int64", "I32": "int32"}


@dataclasses.dataclass(frozen=True)
class HeadBlueprint:
    """A `Blueprint` for a head, whose `params` are still empty. Subclasses may extend `adapt`."""

    head: DraftHead
    naming: Naming
    doubts_taps: str | None = dataclasses.field(default=None, kw_only=True)
    """Why the config does not settle the taps, if so. The user must then give them."""

    @property
    def vocab_size(self) -> int:
        return self.head.config.vocab_size

    def recipes(self) -> Any:
        return TransformerBlueprint(self.head.config, self.naming).recipes(self.head.declare())

    def adapt(self, tensors: Tensors) -> tuple["HeadBlueprint", Tensors]:
        """Configs are often wrong about which tables a head has, so the tensors decide."""
        found = strip_names(tensors, self.naming.prefix, self.naming.buffers)
        embedding, output = (
            found.get(f"{self.naming.modules.get(name)}.weight") for name in ("embedding", "head")
        )
        size = output.shape[0] if output and output.shape else None
        found.pop("t2d", None)  # Only the inverse of d2t.
        token_ids = _token_ids(found.pop("d2t", None), size, self.vocab_size)
        adapted = self.with_head(
            has_embedding=embedding is not None, output_size=size, token_ids=token_ids
        )
        return dataclasses.replace(adapted, naming=self.naming.resolved(found)), found

    def build(self, params: Any, precision: Precision, info: ModelInfo) -> Any:
        settings: Any = {"native": precision.native, "dtype": precision.activations}
        return dataclasses.replace(self.head, params=params, **settings)

    def fitted(self, head: Any, target: Model) -> DraftHead:
        """The built head, with what it takes over from its target."""
        return head

    def with_head(self, **fields: Any) -> "HeadBlueprint":
        """This blueprint, with some fields of its head replaced."""
        return dataclasses.replace(self, head=dataclasses.replace(self.head, **fields))

    def save(self, config: dict[str, Any], folder: Path) -> None:
        """Writes a head that has plain XLA weights, with `config` and its weight signature."""
        head = self.head
        tensors: dict[str, np.ndarray] = {}
        pairs = zip(jax.tree.leaves(self.recipes()), jax.tree.leaves(head.params), strict=True)
        for recipe, array in pairs:
            tensors |= take_apart(recipe, declared_layout(recipe.parameter, array))
        if head.token_ids is not None:
            ids = np.asarray(head.token_ids, np.int64)
            tensors["d2t"] = ids - np.arange(len(ids))
            tensors["t2d"] = np.isin(np.arange(self.vocab_size), ids)
        write_tensors(folder / SINGLE, tensors)
        write_json(folder / CONFIG, config | {_SIGNATURE: vars(head.trained_for)})


class HeadFormat(NamedTuple):
    """One kind of published head."""

    title: str
    """Its name in messages, as in "an EAGLE-3 head"."""
    recognises: Callable[[dict[str, Any]], bool]
    """Whether the content of a config.json is of this kind. It must not raise."""
    read: Callable[[Fields, int | None], HeadBlueprint]
    """Takes the config, and the target's depth if it is known, which sets the default taps."""


def architecture(config: dict[str, Any]) -> str:
    """The first of a config's `architectures`, or an empty text."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def read_taps(fields: Fields, name: str, offset: int = 0) -> tuple[int, ...] | None:
    """A list of layer ids, as taps. `offset` is 1 where id `k` means the output of layer `k`."""
    if (ids := fields.get(name)) is None:
        return None
    if not isinstance(ids, list) or not ids or any(type(i) is not int for i in ids):
        raise fields.unsupported(name, "a list of layer numbers")
    return tuple(i + offset for i in ids)


def read_target_name(fields: Fields) -> str | None:
    """The target, where speculators and DeepSpec name it."""
    verifier = fields.section("speculators_config").section("verifier")
    name = verifier.get("name_or_path") or fields.get("target_model_name_or_path")
    return name if isinstance(name, str) else None


def read_signature(fields: Fields) -> Signature:
    """The signature that `HeadBlueprint.save` wrote, or an empty one."""
    entry = fields.section(_SIGNATURE)
    sample = entry.get("sample", [])
    if not isinstance(sample, list) or any(type(x) not in (int, float) for x in sample):
        raise entry.unsupported("sample", "a list of numbers")
    return Signature(str(entry.get("name", "another model")), tuple(sample))


def read_integers(tensor: StoredTensor | None, size: int) -> np.ndarray | None:
    """None unless the tensor holds so many."""
    if tensor is None or tensor.shape != (size,) or tensor.dtype not in _INTEGERS:
        return None
    return dataclasses.replace(tensor, dtype=_INTEGERS[tensor.dtype]).read()


def _token_ids(d2t: StoredTensor | None, size: int | None, vocab_size: int) -> Any:
    """The target's id for each row of the output matrix, or None if the rows are in its order."""
    if size is None or (d2t is None and size == vocab_size):
        return None
    if (offsets := read_integers(d2t, size)) is None:
        raise SpecdecError(
            f"Its output matrix has {size:,} rows for {vocab_size:,} tokens, so it needs a tensor "
            f"'d2t' of {size:,} integers. Use a complete copy of the head."
        )
    ids = np.arange(size) + offsets
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < size:
        raise SpecdecError(
            f"Its tensor 'd2t' does not name {size:,} different tokens below {vocab_size:,}. Use a "
            "complete copy of the head."
        )
    return None if np.array_equal(ids, np.arange(vocab_size)) else ids.astype(np.int32)
