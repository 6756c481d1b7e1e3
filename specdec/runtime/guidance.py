"""What the host adds to one slice: the rows' constraints, and their predictions' draft tokens.

None of it is in the batch's state, so a slice whose rows need none runs a program without it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from specdec.contracts import Processors
from specdec.decoding.forced import Hints
from specdec.decoding.loop import Inputs
from specdec.decoding.slices import Guidance
from specdec.processors import masks
from specdec.runtime.form import Form
from specdec.runtime.sequence import Sequence

_PREDICTED = 31
"""The most tokens that one round drafts from a prediction."""

Anchors = list[masks.Anchor | None]


def for_slice(
    form: Form, rows: Mapping[int, Sequence], width: int, room: int, is_open: bool
) -> tuple[Guidance, Anchors]:
    """Hold the anchors while the slice runs. `room` is the most tokens that it adds to a row.

    An engine has three programs: without guidance, with it, and with slots for predictions too.
    `generate` has the one that serves all of its requests.
    """
    requests = [sequence.request for sequence in rows.values()]
    predicts = any(x.prediction for x in requests) if is_open else form.predicts
    if is_open and not predicts and all(x.speculate and not x.constraint for x in requests):
        return Guidance(), []
    anchors = _anchors(rows, width)
    tokens: Any = np.full((width, _PREDICTED * predicts), -1, np.int32)
    is_sure: Any = np.zeros(width, bool)
    is_off: Any = np.zeros(width, bool)
    for row, sequence in rows.items():
        is_off[row] = not sequence.request.speculate
        if sequence.prediction:
            draft = sequence.prediction.draft(sequence.tokens)[:_PREDICTED]
            tokens[row, : len(draft)] = draft
            is_sure[row] = sequence.prediction.is_sure
    hints = Hints(tokens, is_sure, is_off) if predicts or form.pauses else None
    return Guidance(masks.stage(anchors, room) if form.constrains else None, hints), anchors


def whole(form: Form, rows: Mapping[int, Sequence]) -> tuple[Inputs, Anchors]:
    """New sequences with their constraints, for a loop that runs without a scheduler."""
    inputs, anchors = form.pack(rows, form.rows), _anchors(rows, form.rows)
    stages = inputs.processors.stages + ((masks.stage(anchors, 0),) if form.constrains else ())
    return dataclasses.replace(inputs, processors=Processors(stages), written=None), anchors


def _anchors(rows: Mapping[int, Sequence], width: int) -> Anchors:
    anchors: Anchors = [None] * width
    for row, sequence in rows.items():
        if sequence.matcher:
            anchors[row] = masks.anchor(sequence.matcher, sequence.tokens, row)
    return anchors
