"""The logical axes of parameters, and how each is cut into equal shards."""

import dataclasses

import numpy as np

ZERO = -1
"""In the result of `Axis.cut`, an entry that is padding."""


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis made of `units` equal runs, each of which must stay on one device.

    `sharding.RULES` says which mesh axis, if any, a `name` is spread over.
    """

    name: str
    units: int
    pads: bool = False
    """Whether more units, all zero, leave the model's output as it is."""

    def cut(self, size: int, shards: int) -> np.ndarray | None:
        """For each shard, the entries that it holds. None if the axis cannot be cut so."""
        if self.units % shards and not self.pads:
            return None
        return _deal(np.arange(size).reshape(self.units, -1), shards)


@dataclasses.dataclass(frozen=True)
class Heads(Axis):
    """A unit is a key-value head: its `queries` heads, then `kv_parts` of key and value.

    With too few units for the shards, the queries form smaller groups, each with its own copy of
    the key and value.
    """

    queries: int = 1
    kv_parts: int = 0
    query_parts: int = 1
    """2 if a gate of the same size follows each query."""

    def cut(self, size: int, shards: int) -> np.ndarray:
        def heads_on_a_shard(copies: int) -> int:
            return _ceil(self.units * copies, shards) * (_ceil(self.queries, copies) + 1)

        copies = min(range(1, self.queries + 1), key=heads_on_a_shard)
        parts = self.queries * self.query_parts
        heads = np.arange(size).reshape(self.units, parts + self.kv_parts, -1)
        groups = [
            np.concatenate([group, head[parts:].ravel()])
            for head in heads
            for group in _deal(head[:parts].reshape(self.queries, -1), copies)
        ]
        return _deal(np.stack(groups), shards)


@dataclasses.dataclass(frozen=True)
class Blocks(Axis):
    """Padded with zeros until every shard has a multiple of `block` units."""

    block: int = 1

    def cut(self, size: int, shards: int) -> np.ndarray:
        blocks = _deal(np.arange(size).reshape(self.units, -1), shards * self.block)
        return blocks.reshape(shards, -1)


def _deal(units: np.ndarray, hands: int) -> np.ndarray:
    padded = np.pad(units, ((0, -len(units) % hands), (0, 0)), constant_values=ZERO)
    return padded.reshape(hands, -1)


def _ceil(count: int, by: int) -> int:
    return -(-count // by)
