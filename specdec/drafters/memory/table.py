"""A hash table from the last few tokens of a text to what the target predicted after them.

An entry is eight 32-bit words: the n-gram's key, its scope, its count and last use, and five
tokens, each with its mean probability. A full bucket drops the entry that was written longest ago.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from specdec.pytrees import pytree

ORDERS = (1, 2, 3, 4, 6, 10, 24)
"""The lengths of the n-grams."""
KEPT, WAYS = 5, 4
WORDS = 3 + KEPT
MOST_IDS = 1 << 20
_KEY, _SEAL, _USE, _TOKENS = 0, 1, 2, slice(3, None)
_PROB_BITS, _COUNT_BITS = 12, 8
_CERTAIN, _MOST_COUNT = (1 << _PROB_BITS) - 1, (1 << _COUNT_BITS) - 1
_HORIZON = 16
"""A mean follows about so many of the latest predictions, so that a new token can get in."""

_Words = Any
"""An array of JAX, or of NumPy on the host."""


@pytree
class Found:
    """The entries of some n-grams. All is 0 for one that is absent."""

    tokens: Int[Array, "*K kept"]
    probs: Float[Array, "*K kept"]
    counts: Int[Array, "*K"]


@pytree
class Table:
    entries: UInt32[Array, "size words"]
    clock: UInt32[Array, ""]
    """Counts the updates, above the bits of an entry's count."""

    @classmethod
    def empty(cls, size: int) -> "Table":
        return cls(jnp.zeros((size, WORDS), jnp.uint32), jnp.uint32(0))

    def find(self, keys: Array, scopes: Array, start: Array | None) -> Found:
        """The scope's own entries, or else those of `start`, which all scopes read."""
        return _unpacked(self._search(keys, scopes, start)[1])

    def updated(
        self,
        keys: UInt32[Array, "*K"],
        scopes: UInt32[Array, "*#K"],
        start: Array | None,
        tokens: Int[Array, "*#K T"],
        probs: Float[Array, "*#K T"],
        is_wanted: Bool[Array, "*K"],
    ) -> "Table":
        """Averages a prediction into each key's entry. Of two for one entry, one is lost."""
        places, entries = self._search(keys, scopes, start)
        old, shape = _unpacked(entries), (*keys.shape, tokens.shape[-1])
        rate = 1 / jnp.minimum(old.counts + 1, _HORIZON)[..., None]
        tokens = jnp.concatenate([old.tokens, jnp.broadcast_to(tokens, shape)], -1)
        probs = jnp.concatenate([(1 - rate) * old.probs, rate * probs], -1)
        same = tokens[..., :, None] == tokens[..., None, :]
        probs = (same * probs[..., None, :]).sum(-1) * is_first(same)
        # A GPU's kernel for the top k takes only a matrix.
        best, order = (x.reshape(old.probs.shape) for x in lax.top_k(_matrix(probs), KEPT))
        kept = jnp.uint32(jnp.take_along_axis(tokens, order, -1)) << _PROB_BITS
        kept |= jnp.uint32(jnp.rint(jnp.clip(best, 0, 1) * _CERTAIN))
        clock = self.clock + (1 << _COUNT_BITS)
        use = clock | jnp.uint32(jnp.minimum(old.counts + 1, _MOST_COUNT))
        # An accelerator may mix two writes to one place. The sum then names no scope.
        seal = scopes + keys + use + kept.sum(-1, jnp.uint32)
        new = jnp.concatenate([jnp.stack([keys, seal, use], -1), kept], -1)
        places = jnp.where(is_wanted, places, len(self.entries))
        return Table(self.entries.at[places].set(new, mode="drop"), clock)

    def of_scope(self, scope: int) -> np.ndarray:
        """On the host: that scope's entries, the latest first, as entries of scope 0."""
        entries = np.asarray(self.entries)
        own = entries[_is_used(entries) & (_scopes(entries) == scope)]
        own[:, _SEAL] -= np.uint32(scope)
        return own[np.argsort(_ages(own, np.asarray(self.clock)), kind="stable")]

    def _search(self, keys: Array, scopes: Array, start: Array | None) -> tuple[Array, Array]:
        """Where each key's entry is or would go, and that entry or zeros."""
        places, bucket, hits = _bucket(self.entries, keys, scopes)
        ages = jnp.where(_is_used(bucket), _ages(bucket, self.clock), 1 << 29)
        way = jnp.where(hits, 1 << 30, ages).argmax(-1)
        entries = (bucket * hits[..., None]).max(-2)
        if start is not None:
            _, bucket, known = _bucket(start, keys, jnp.uint32(0))
            entries = jnp.where(
                hits.any(-1)[..., None], entries, (bucket * known[..., None]).max(-2)
            )
        return places + way, entries


def keys_of(tails: Int[Array, "*B L"], orders: tuple[int, ...]) -> UInt32[Array, "*B orders"]:
    """A key for each n-gram that ends `tails`."""
    back = np.arange(tails.shape[-1], 0, -1, dtype=np.uint32)
    terms = _mixed(jnp.uint32(tails + 1) * np.uint32(32) + back)
    return (terms[..., None, :] * (back <= np.array(orders)[:, None])).sum(-1, jnp.uint32)


def is_first(same: Bool[Array, "*B N N"]) -> Bool[Array, "*B N"]:
    """Which of some values are not equal to an earlier one."""
    return ~(same & np.tri(same.shape[-1], k=-1, dtype=bool)).any(-1)


def filled(entries: np.ndarray, most: int) -> np.ndarray:
    """On the host: a table's array for entries of scope 0. Earlier ones take precedence."""
    entries = entries[np.sort(np.unique(entries[:, _KEY], return_index=True)[1])[:most]]
    # Half empty, so that few buckets overflow, and in few sizes, so that few programs compile.
    size = max(2 << len(entries).bit_length(), 1 << 16)
    places = _first_place(entries[:, _KEY], np.zeros(1, np.uint32), size)
    order = np.argsort(places, kind="stable")
    places, table = places[order], np.zeros((size, WORDS), np.uint32)
    ways = np.arange(len(places)) - np.searchsorted(places, places)
    table[(places + ways)[ways < WAYS]] = entries[order[ways < WAYS]]
    return table


def used(table: _Words) -> np.ndarray:
    """On the host: the entries of a table's array."""
    entries = np.asarray(table)
    return entries[_is_used(entries)]


def _bucket(table: Array, keys: Array, scopes: Array) -> tuple[Array, Array, Array]:
    """The first place of each key's bucket, the bucket's entries, and which one is the key's."""
    first = jnp.int32(_first_place(keys, scopes, len(table)))
    bucket = jnp.asarray(table).at[first[..., None] + np.arange(WAYS)].get(mode="promise_in_bounds")
    is_own = (bucket[..., _KEY] == keys[..., None]) & (_scopes(bucket) == scopes[..., None])
    return first, bucket, is_own & _is_used(bucket)


def _first_place(keys: _Words, scopes: _Words, size: int) -> _Words:
    return _mixed(keys ^ _mixed(scopes)) % np.uint32(size // WAYS) * np.uint32(WAYS)


def _mixed(x: _Words) -> _Words:
    """MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _is_used(entries: _Words) -> _Words:
    return entries[..., _USE] & _MOST_COUNT > 0


def _scopes(entries: _Words) -> _Words:
    return entries[..., _SEAL] * np.uint32(2) - entries.sum(-1, np.uint32)


def _ages(entries: _Words, clock: _Words) -> _Words:
    return ((clock | _MOST_COUNT) - entries[..., _USE]) >> _COUNT_BITS


def _unpacked(entries: Array) -> Found:
    words, counts = entries[..., _TOKENS], jnp.int32(entries[..., _USE] & _MOST_COUNT)
    return Found(jnp.int32(words >> _PROB_BITS), jnp.float32(words & _CERTAIN) / _CERTAIN, counts)


def _matrix(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1])
