"""The batches of a run. Each is a function of the seed and of how many examples came before."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from specdec.errors import SpecdecError
from specdec.training.batches import Batch, Row
from specdec.training.examples import Example, recorded_taps
from specdec.training.objective import Objective
from specdec.training.settings import Settings

_ORDER, _LAYOUT = 0, 1


class Stream:
    """Shuffles the examples anew for each epoch, and drops or cuts none."""

    def __init__(
        self, objective: Objective, examples: Sequence[Example], settings: Settings
    ) -> None:
        self._objective, self._examples, self._settings = objective, examples, settings
        self._order = functools.lru_cache(2)(self._shuffled)
        for index in range(len(examples)):
            self._check_fit(index, 0)

    def take(self, seen: int) -> tuple[Batch, int, int]:
        """A step's batches along a new first axis, with their numbers of examples and tokens."""
        settings = self._settings
        rows = [self._empty_row() for _ in range(settings.rows * settings.accumulate)]
        current, count = 0, 0
        while True:
            epoch, place = divmod(seen + count, len(self._examples))
            index = self._order(epoch)[place]
            # The last example's row comes first, since it may hold the start of this one.
            emptiest = min(range(len(rows)), key=lambda i: len(rows[i].nodes))
            for choice in dict.fromkeys((current, emptiest)):
                row = self._with(rows[choice], index, epoch)
                if not row.overflows:
                    rows[choice], current, count = row, choice, count + 1
                    break
            else:
                self._check_fit(index, epoch)
                break
            if count == len(self._examples):
                break
        batch = jax.tree.map(
            lambda x: x.reshape(settings.accumulate, settings.rows, *x.shape[1:]),
            Batch.of(rows, self._objective.terms),
        )
        batch = dataclasses.replace(batch, remat=settings.remat, dtype=settings.dtype)
        return batch, count, sum(len(row.nodes) for row in rows)

    def _empty_row(self) -> Row:
        return Row(self._settings.length, self._settings.scored or self._settings.length)

    def _with(self, row: Row, index: int, epoch: int) -> Row:
        row, rng = row.copy(), np.random.default_rng([self._settings.seed, _LAYOUT, epoch, index])
        example = self._examples[index]
        self._objective.lay_out(row, example, rng)
        if recorded := recorded_taps(example):
            row.recorded.append(([*example.prompt, *example.answer], recorded))
        return row

    def _check_fit(self, index: int, epoch: int) -> None:
        row = self._with(self._empty_row(), index, epoch)
        if row.overflows:
            raise SpecdecError(
                f"Example {index + 1} needs length={len(row.nodes)} and scored="
                f"{max(map(len, row.marks.values()), default=0)}, but rows have {row.length} and "
                f"{row.scored}. Raise those settings, or shorten it."
            )

    def _shuffled(self, epoch: int) -> list[int]:
        rng = np.random.default_rng([self._settings.seed, _ORDER, epoch])
        size, runs = self._settings.together, []
        order = sorted(rng.permutation(len(self._examples)).tolist(), key=self._group)
        for _, members in itertools.groupby(order, self._group):
            group = list(members)
            runs += [group[first : first + size] for first in range(0, len(group), size)]
        return [index for run in rng.permutation(len(runs)) for index in runs[run]]

    def _group(self, index: int) -> str:
        return self._examples[index].group
