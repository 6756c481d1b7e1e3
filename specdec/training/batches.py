"""Packs texts into rows. A row is a forest of tokens in which texts share their common start.

That one idea packs several examples into a row, reads a shared schema once, and puts a teacher's
text and a student's draft tokens through one pass.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specdec.contracts import ROOT, Nodes
from specdec.contracts.trees import fold_paths
from specdec.errors import SpecdecError
from specdec.models import Transformer
from specdec.models.layers import Hidden
from specdec.models.masked import MaskedPass
from specdec.ops import Mask
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static
from specdec.training.examples import Recorded


class Row:
    """One row of a batch, on the host. Objectives call `add` and `mark`.

    Attributes:
        length: The most tokens.
        scored: The most marks of each term.
    """

    def __init__(self, length: int, scored: int) -> None:
        self.length, self.scored = length, scored
        self.nodes: dict[tuple[int, int], int] = {}
        """The index of each pair of parent and token, in order."""
        self.marks: dict[str, list[tuple[int, ...]]] = {}
        self.recorded: list[tuple[list[int], Recorded]] = []
        """Texts whose hidden states are known."""

    def add(self, tokens: Iterable[int], after: int = ROOT) -> list[int]:
        """The nodes that spell `tokens` after a node. Those that are already there are reused."""
        path = []
        for token in tokens:
            after = self.nodes.setdefault((after, int(token)), len(self.nodes))
            path.append(after)
        return path

    def mark(self, term: str, nodes: Iterable[int], *targets: Iterable[int]) -> None:
        """Says that a term of the loss reads `nodes`, and gives each of them some integers."""
        self.marks.setdefault(term, []).extend(zip(nodes, *targets, strict=True))

    def add_answer(self, prompt: Sequence[int], answer: Sequence[int]) -> list[int]:
        """Adds a text, and returns the node that predicts each token of the answer."""
        return self.add([*prompt, *answer[:-1]])[len(prompt) - 1 :]

    def find(self, tokens: Iterable[int]) -> list[int]:
        """The nodes that spell as much of `tokens` as the row has."""
        path = [ROOT]
        for token in tokens:
            if (node := self.nodes.get((path[-1], int(token)))) is None:
                break
            path.append(node)
        return path[1:]

    @property
    def overflows(self) -> bool:
        return len(self.nodes) > self.length or any(
            len(marks) > self.scored for marks in self.marks.values()
        )

    def copy(self) -> "Row":
        other = Row(self.length, self.scored)
        other.nodes, other.recorded = dict(self.nodes), list(self.recorded)
        other.marks = {term: list(marks) for term, marks in self.marks.items()}
        return other


@pytree
class Marks:
    """Where a term of the loss reads. Logits are computed only there."""

    nodes: Int[Array, "B R"]
    targets: Int[Array, "B R K"]
    weights: Float[Array, "B R"]
    """They sum to 1 over all batches of a step, and are 0 for padding."""

    def read(self, values: Array) -> Array:
        return pick(values, self.nodes)

    def mean(self, values: Float[Array, "B R"]) -> Float[Array, ""]:
        """This batch's part of the step's mean."""
        return (values * self.weights).sum()


@pytree
class Batch:
    """Rows on the device. A token sees its ancestors and itself."""

    tokens: Int[Array, "B T"]
    parents: Int[Array, "B T"]
    marks: dict[str, Marks]
    remat: bool = static(default=False)
    dtype: str = static(default="float32")
    recorded: dict[int, Float[Array, "B T H"]] | None = None
    """The hidden states by layer, if the examples come from `record_taps`."""

    @classmethod
    def of(cls, rows: Sequence[Row], terms: Mapping[str, int]) -> "Batch":
        """NumPy arrays for `rows`. `terms` gives the number of targets of each term."""
        tokens = np.zeros((len(rows), rows[0].length), np.int32)
        parents, marks = tokens + ROOT, {}
        for i, row in enumerate(rows):
            if row.nodes:
                parents[i, : len(row.nodes)], tokens[i, : len(row.nodes)] = zip(
                    *row.nodes, strict=True
                )
        for term, targets in terms.items():
            table = np.zeros((len(rows), rows[0].scored, 1 + targets), np.int32)
            weights = np.zeros(table.shape[:2], np.float32)
            for i, row in enumerate(rows):
                if entries := row.marks.get(term):
                    table[i, : len(entries)], weights[i, : len(entries)] = entries, 1
            weights /= max(weights.sum(), 1)
            marks[term] = Marks(table[..., 0], table[..., 1:], weights)  # type: ignore[arg-type]
        return cls(tokens, parents, marks, recorded=_recorded(rows))  # type: ignore[arg-type]

    @property
    def sight(self) -> Mask:
        rows, length = self.tokens.shape
        itself = jnp.broadcast_to(jnp.eye(length, dtype=bool), (rows, length, length))
        parents = jnp.asarray(self.parents)
        positions = fold_paths(jnp.add, jnp.ones_like(parents), parents) - 1
        return Mask(positions, fold_paths(jnp.logical_or, itself, parents))

    def nodes(self, sight: Mask) -> Nodes:
        zeros = jnp.zeros(self.tokens.shape[0], jnp.int32)
        return Nodes(
            self.tokens, sight.positions, self.parents, zeros, zeros + self.tokens.shape[1]
        )

    def states(self, model: Transformer) -> list[Hidden]:
        """The hidden states after 0, 1, ... layers."""
        model, sight = dataclasses.replace(model, dtype=self.dtype), self.sight
        nodes = self.nodes(sight)
        states, run = [model.embed(nodes)], MaskedPass(model, sight, nodes, remat=self.remat)
        for layer in range(model.config.layers):
            states.append(run(layer, states[-1]))
        return states

    def taps(self, model: Transformer, layers: Sequence[int]) -> list[Hidden]:
        """The hidden states after each of `layers`: recorded ones, or else from running `model`."""
        if self.recorded is None:
            states = self.states(model)
            return [states[layer] for layer in layers]
        if not self.recorded.keys() >= set(layers):
            raise SpecdecError(
                f"The objective reads the taps {sorted(set(layers))}, and the examples hold "
                f"{sorted(self.recorded)}. Record them again, with the objective's `taps`."
            )
        return [jnp.asarray(self.recorded[layer], self.dtype) for layer in layers]


def _recorded(rows: Sequence[Row]) -> dict[int, Any] | None:
    """Reads the rows' recorded states from disk. Other nodes get zeros."""
    first = next((recorded for row in rows for _, recorded in row.recorded), None)
    if first is None:
        return None
    states = np.zeros((len(rows), rows[0].length, *first.stored.shape[1:]), first.stored.dtype)
    for i, row in enumerate(rows):
        for text, recorded in row.recorded:
            nodes = row.find(text[: recorded.stored.shape[0]])
            states[i, nodes] = recorded.stored.read()[: len(nodes)]
    return {layer: states[:, :, k] for k, layer in enumerate(first.layers)}
