"""The `Model` contract for models that can only read one plain text at a time.

The cache remembers the text that the model read last. Whatever it is asked next, it goes back to
where the two texts part and reads on from there. So a commit only moves tokens, and a tree is read
one branch after another.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.contracts import Model, ModelInfo, Nodes, Scores
from specdec.errors import SpecdecError
from specdec.ops.rows import marked_first, pick, select, write_rows
from specdec.pytrees import pytree, static

Logits = Float[Array, "B T V"]


@pytree
class TextCache:
    text: Int[Array, "B C"]
    """The committed tokens, and then the branch that was read last."""
    length: Int[Array, " B"]
    slots: Int[Array, "B S"]
    known: Int[Array, " B"]
    """How many tokens the model's own cache, `state`, has read."""
    agreed: Int[Array, " B"]
    """`text` has not changed before this index since it was read."""
    state: Any = None
    saved: Any = None
    """For a state that cannot be rewound: an earlier one, and how many tokens it had read."""

    def with_branch(self, tokens: Int[Array, "B S"], count: Int[Array, " B"]) -> "TextCache":
        text = write_rows(self.text, self.length, tokens, count)
        agreed = jnp.where(text == self.text, self.agreed[:, None], jnp.arange(text.shape[1]))
        return dataclasses.replace(self, text=text, agreed=jnp.minimum(self.agreed, agreed.min(1)))


@pytree
class _Wrapped(Model):
    params: Any = dataclasses.field(repr=False)
    call: Callable[..., Any] = static()
    size: int = static()
    context: int = static()
    info: ModelInfo = static()

    @property
    def vocab_size(self) -> int:
        return self.size

    @property
    def max_context(self) -> int:
        return self.context

    def init_cache(self, batch: int, capacity: int, slots: int) -> TextCache:
        def zeros(*shape: int) -> Array:
            return jnp.zeros((batch, *shape), jnp.int32)

        text = zeros(min(capacity + slots, self.context))
        return TextCache(text, length=zeros(), slots=zeros(slots), known=zeros(), agreed=zeros())

    def extend(
        self, cache: TextCache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, TextCache]:
        if taps:
            raise SpecdecError(
                f"A {type(self).__name__} shows no hidden states. Use a drafter that reads none, "
                "or subclass specdec.Model."
            )
        tokens = jnp.clip(nodes.tokens, 0, self.size - 1).astype(jnp.int32)
        slots = write_rows(cache.slots, nodes.start, tokens, nodes.count)
        cache = dataclasses.replace(cache, slots=slots)
        if nodes.is_chain:
            logits, cache = self._read(cache, slots, nodes.start, nodes.count, tokens.shape[1])
        else:
            logits, cache = self._read_tree(cache, nodes)
        return Scores(logits), cache

    def commit(self, cache: TextCache, count: Array, path: Array | None = None) -> TextCache:
        cache = cache.with_branch(cache.slots if path is None else pick(cache.slots, path), count)
        return dataclasses.replace(cache, length=cache.length + count)

    def _read_tree(self, cache: TextCache, nodes: Nodes) -> tuple[Logits, TextCache]:
        batch, width = nodes.tokens.shape
        slots = nodes.start[:, None] + jnp.arange(width)
        live = jnp.arange(width) < nodes.count[:, None]
        paths = pick(ops.lineage_of(nodes.parents), slots) & live[:, :, None]
        among_new = pick(paths.swapaxes(1, 2), slots).swapaxes(1, 2) & live[:, None]
        is_leaf = among_new.sum(1) == 1
        leaves = marked_first(is_leaf)

        def read(i: Array, carry: tuple[Logits, TextCache]) -> tuple[Logits, TextCache]:
            logits, cache = carry
            path = pick(paths, leaves[:, i])
            new = pick(among_new, leaves[:, i]) & (i < is_leaf.sum(1))[:, None]
            branch, count = pick(cache.slots, marked_first(path)), new.sum(1)
            found, cache = self._read(cache, branch, path.sum(1) - count, count, width)
            return select(new, pick(found, jnp.cumsum(new, 1) - 1), logits), cache

        blank = jnp.zeros((batch, width, self.size), jnp.float32)
        return lax.fori_loop(0, is_leaf.sum(1).max(), read, (blank, cache))

    @abc.abstractmethod
    def _read(
        self, cache: TextCache, branch: Int[Array, "B S"], skip: Array, count: Array, width: int
    ) -> tuple[Logits, TextCache]:
        """The logits at `branch[skip:skip + count]`, when it follows the committed text."""


@pytree
class FunctionModel(_Wrapped):
    """What `wrap_function` makes: every pass reads the whole text again."""

    def _read(
        self, cache: TextCache, branch: Int[Array, "B S"], skip: Array, count: Array, width: int
    ) -> tuple[Logits, TextCache]:
        cache = cache.with_branch(branch, skip + count)
        wanted = (cache.length + skip)[:, None] + jnp.arange(width)
        return pick(self.call(self.params, cache.text), wanted).astype(jnp.float32), cache


@pytree
class FlaxModel(_Wrapped):
    """What `wrap_flax` makes: each row has its own cache, which starts as `empty`."""

    empty: Any = dataclasses.field(repr=False)
    counter: str | None = static()

    def init_cache(self, batch: int, capacity: int, slots: int) -> TextCache:
        cache = super().init_cache(batch, capacity, slots)
        state = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (batch, *leaf.shape)), self.empty)
        saved = None if self.counter else (state, cache.known)
        return dataclasses.replace(cache, state=state, saved=saved)

    def _read(
        self, cache: TextCache, branch: Int[Array, "B S"], skip: Array, count: Array, width: int
    ) -> tuple[Logits, TextCache]:
        size = cache.text.shape[1]
        block = min(width, size) if self.counter else 1
        first = cache.length + skip
        stop = jnp.minimum(first + count, size) * (count > 0)
        cache = cache.with_branch(branch, (skip + count) * (count > 0))
        cache = self._rewound(cache, jnp.minimum(cache.agreed, jnp.where(count > 0, first, size)))

        def step(carry: tuple[Logits, TextCache]) -> tuple[Logits, TextCache]:
            logits, cache = carry
            going = cache.known < stop
            # Near the end, a block steps back to fit, so the module's cache needs no spare room.
            origin = jnp.minimum(cache.known, size - block)
            tokens = pick(cache.text, origin[:, None] + jnp.arange(block))
            found, state = jax.vmap(self._step)(cache.state, tokens, origin)
            saved = cache.saved
            if not self.counter:
                saved = _choose(cache.known <= cache.length, (cache.state, cache.known), saved)
                state = _choose(going, state, cache.state)
            known = jnp.where(going, jnp.minimum(origin + block, stop), cache.known)
            index = (first - origin)[:, None] + jnp.arange(width)
            inside = going[:, None] & (index >= 0) & (index < block)
            cache = dataclasses.replace(cache, known=known, state=state, saved=saved)
            return select(inside, pick(found, index), logits), cache

        blank = jnp.zeros((count.shape[0], width, self.size), jnp.float32)
        logits, cache = lax.while_loop(lambda c: (c[1].known < stop).any(), step, (blank, cache))
        return logits, dataclasses.replace(cache, agreed=cache.known)

    def _rewound(self, cache: TextCache, most: Int[Array, " B"]) -> TextCache:
        """Makes the state forget all but at most `most` tokens."""
        if self.counter:
            return dataclasses.replace(cache, known=jnp.minimum(cache.known, most))
        state, known = _choose(cache.known > most, cache.saved, (cache.state, cache.known))
        return dataclasses.replace(cache, state=state, known=known)

    def _step(self, state: Any, tokens: Array, origin: Array) -> tuple[Array, Any]:
        def rewind(path: tuple[Any, ...], leaf: Array) -> Array:
            return jnp.full_like(leaf, origin) if self.counter in names_on(path) else leaf

        logits, state = self.call(self.params, jax.tree.map_with_path(rewind, state), tokens[None])
        return logits[0].astype(jnp.float32), state


def names_on(path: tuple[Any, ...]) -> list[str]:
    return jax.tree_util.keystr(path, simple=True, separator="/").split("/")


def _choose(rows: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(functools.partial(select, rows), chosen, otherwise)
