"""A model without some of its layers. It shares the weights."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

from specdec.contracts import ModelInfo, Nodes, Scores
from specdec.contracts.model import ModelWrapper
from specdec.early_exit.heads import ExitHeads, check_heads, through_lens
from specdec.early_exit.parts import SUBLAYERS, check_transformer, filling, only
from specdec.errors import SpecdecError, check_integer
from specdec.models import KVCache, Transformer
from specdec.models.layers import Hidden
from specdec.pytrees import pytree, static


@pytree
class Derived(ModelWrapper):
    """A model that runs part of a transformer."""

    model: Transformer

    @property
    def info(self) -> ModelInfo:  # type: ignore[override]
        return self.model.info

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size


@pytree
class View(Derived):
    """A transformer that leaves layers out. Lossy as a target, and exact as a draft.

    Attributes:
        skip: Layers, counted from 0, or halves of them such as "3.attention" and "3.mlp".
        heads: A tuned lens for the last layer that runs.
    """

    skip: tuple[int | str, ...] = static(default=())
    heads: ExitHeads | None = None

    def __post_init__(self) -> None:
        check_transformer(self.model)
        object.__setattr__(self, "skip", checked_skips(self.skip, self.model.config.layers))
        if not any("attention" in kept for kept in self._kept):
            raise SpecdecError("This view has no attention left. Skip fewer layers.")
        if self.heads is not None:
            check_heads(self.heads, self.model, {self._end} - {len(self._kept)}, "lens")

    @classmethod
    def first(cls, model: Transformer, layers: int, heads: ExitHeads | None = None) -> "View":
        """The first `layers` layers."""
        check_transformer(model)
        check_integer("The number of layers", layers, 1, model.config.layers)
        return cls(model, tuple(range(layers, model.config.layers)), heads)

    @classmethod
    def every_other(cls, model: Transformer) -> "View":
        """Layers 0, 2, 4 and so on."""
        check_transformer(model)
        return cls(model, tuple(range(1, model.config.layers, 2)))

    @property
    def exact(self) -> bool:
        return not self.skip

    @property
    def shared_layers(self) -> int:
        """How many leading layers compute just what the whole model's do."""
        cut = (i for i, kept in enumerate(self._kept) if kept != SUBLAYERS)
        return next(cut, len(self._kept))

    def init_cache(self, batch: int, capacity: int, slots: int) -> KVCache:
        cache = self.model.init_cache(batch, capacity, slots)
        used = _used_caches(self.model, self._kept)
        layers = tuple(own if i in used else None for i, own in enumerate(cache.layers))
        return dataclasses.replace(cache, layers=layers)

    def extend(
        self, cache: KVCache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, KVCache]:
        model = self.model
        for tap in taps:
            check_integer("A tap", tap, 0, model.config.layers)
        states, cache = run_sublayers(model, model.embed(nodes), cache, nodes, self._kept)
        logits = model.logits(
            through_lens(self.heads, self._end, states[-1], nodes.count), nodes.count
        )
        return Scores(logits, tuple(states[tap] for tap in taps)), cache

    @property
    def _kept(self) -> list[tuple[str, ...]]:
        return kept_sublayers(self.skip, self.model.config.layers)

    @property
    def _end(self) -> int:
        return max(i + 1 for i, kept in enumerate(self._kept) if kept)


def run_sublayers(
    model: Transformer,
    hidden: Hidden,
    cache: KVCache,
    nodes: Nodes,
    kept: Sequence[tuple[str, ...]],
    first: int = 0,
) -> tuple[list[Hidden], KVCache]:
    """`run_layers` from layer `first` on, with only the `kept` halves of each layer.

    Attention that is skipped still writes its keys and values if a later layer shares them.
    """
    states, used = [hidden], _used_caches(model, kept)
    # One layer at a time, so that outside `jit` all layers and all sets share a few programs.
    for layer, halves in list(enumerate(kept))[first:]:
        if layer in used and "attention" not in halves:
            cache = model.run_layers(states[-1], cache, nodes, [layer], filling)[1]
        layers = [layer] if halves else []
        after, cache = model.run_layers(states[-1], cache, nodes, layers, only(halves))
        states.append(after[-1])
    return states, cache


def _used_caches(model: Transformer, kept: Sequence[tuple[str, ...]]) -> set[int]:
    return {model.config.cache_owner(i) for i, halves in enumerate(kept) if "attention" in halves}


def kept_sublayers(skip: tuple[int | str, ...], depth: int) -> list[tuple[str, ...]]:
    """For each layer, the sublayers that a checked `skip` leaves."""
    return [
        tuple(name for name in SUBLAYERS if i not in skip and f"{i}.{name}" not in skip)
        for i in range(depth)
    ]


def checked_skips(skip: Iterable[int | str], depth: int) -> tuple[int | str, ...]:
    """One spelling for each set, so that equal views share a compilation."""
    if isinstance(skip, str) or not isinstance(skip, Iterable):
        raise SpecdecError(f"skip must be a list such as [3, '5.mlp'], not {skip!r:.60}.")
    halves: dict[int, set[str]] = {}
    for entry in skip:
        match = re.fullmatch(r"([0-9]{1,9})(?:\.(attention|mlp))?", str(entry).strip())
        if not match or int(match[1]) >= depth:
            raise SpecdecError(
                f"Cannot skip {entry!r:.40}. Name a layer from 0 to {depth - 1}, or half of one, "
                "as in 0.attention or 0.mlp."
            )
        halves.setdefault(int(match[1]), set()).update([match[2]] if match[2] else SUBLAYERS)
    return tuple(
        i if len(names) == len(SUBLAYERS) else f"{i}.{names.pop()}"
        for i, names in sorted(halves.items())
    )
