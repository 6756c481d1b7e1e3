"""The shapes that a batch is compiled for, and how sequences become arrays of those shapes."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from specdec.contracts import Sampling
from specdec.decoding import top_logprobs
from specdec.decoding.decode import EOS_SLOTS
from specdec.decoding.state import Inputs
from specdec.processors.batching import Layout
from specdec.prompting import inputs
from specdec.runtime.request import Request
from specdec.runtime.sequence import Sequence


def kind_of(sampling: Sampling) -> Hashable:
    """Settings of different classes cannot be rows of one batch."""
    leaves, structure = jax.tree.flatten(sampling)
    return structure, *((np.shape(leaf), np.result_type(leaf).kind) for leaf in leaves)


_USUAL_SAMPLING = kind_of(Sampling())


@dataclasses.dataclass(frozen=True)
class Form:
    """Batches of equal forms run the same programs."""

    rows: int
    capacity: int
    """The tokens of prompt and answer that a row's history has room for."""
    processors: Layout = dataclasses.field(default_factory=Layout)
    top_logprobs: int = 0
    eos_ids: int = EOS_SLOTS
    sampling: Hashable = _USUAL_SAMPLING
    constrains: bool = False
    predicts: bool = False
    pauses: bool = False
    """Whether a request may have a constraint, have a prediction, or turn drafting off."""

    def widened(self, requests: Iterable[Request]) -> "Form":
        """A form for these requests' settings too, with the first one's kind of sampling."""
        requests = list(requests)
        counts = [self.top_logprobs, *(request.top_logprobs for request in requests)]
        return dataclasses.replace(
            self,
            processors=self.processors.widened(*(request.processors for request in requests)),
            top_logprobs=top_logprobs.width(counts),
            eos_ids=max(self.eos_ids, *(len(request.eos_ids) for request in requests)),
            sampling=kind_of(requests[0].sampling),
            constrains=self.constrains or any(x.constraint for x in requests),
            predicts=self.predicts or any(x.prediction for x in requests),
            pauses=self.pauses or not all(x.speculate for x in requests),
        )

    def pack(self, sequences: Mapping[int, Sequence], rows: int) -> Inputs:
        """The sequences in their rows. The other rows have no budget, so they never run."""
        first = next(iter(sequences.values()))
        filled = [sequences.get(row, first) for row in range(rows)]
        requests = [sequence.request for sequence in filled]
        is_used = np.array([row in sequences for row in range(rows)])
        ends = [np.pad(x.eos_ids, (0, self.eos_ids - len(x.eos_ids)), "edge") for x in requests]
        arrays: dict[str, Any] = {
            "budgets": _column(*(sequence.budget for sequence in filled)) * is_used,
            "seeds": np.array([divmod(x.seed, 2**32) for x in requests], np.uint32),
            "sampling": jax.tree.map(_column, *(x.sampling for x in requests)),
            "eos_ids": np.stack(ends),
            "processors": self.processors.rows([x.processors for x in requests]),
            "top_logprobs": top_logprobs.wanted(
                [x.top_logprobs for x in requests], self.top_logprobs
            ),
            "rounds": _column(*(sequence.rounds for sequence in filled)),
            "written": _column(*(len(sequence.tokens) for sequence in filled)),
            "scopes": _column(*(sequence.scope_number for sequence in filled)),
        }
        return Inputs(inputs.stacked([x.text for x in filled], self.capacity), **arrays)


def _column(*values: Any) -> np.ndarray:
    column = np.array(values)
    return column.astype({"f8": np.float32, "i8": np.int32}.get(column.dtype.str[1:], column.dtype))
