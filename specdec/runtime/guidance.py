"""What the host adds to one slice: the rows' constraints, and their predictions' draft tokens.

None of it is in the batch's state, so a slice whose rows need none can run a program without it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from specdec.contracts import Processors
from specdec.decoding.forced import Hints
from specdec.decoding.loop import Decoder
from specdec.decoding.slices import Guidance, most_tokens
from specdec.decoding.state import Inputs
from specdec.ops.platforms import platform
from specdec.processors import masks
from specdec.runtime.form import Form
from specdec.runtime.sequence import Sequence

PREDICTED = 31
"""The most tokens that one round drafts from a prediction."""
_DEEP = 15
"""A drafter of this depth has slots enough for predictions."""

Anchors = list[masks.Anchor | None]


def for_slice(
    decoder: Decoder, form: Form, rows: Mapping[int, Sequence], width: int, is_open: bool
) -> tuple[Guidance, Anchors]:
    """Hold the anchors while the slice runs.

    `generate` has the one program that serves all of its requests. So has an engine on a CPU with
    a deep drafter, since each takes long to compile. Other engines have three: without guidance,
    with it, and with slots for predictions too.
    """
    requests, slots = [sequence.request for sequence in rows.values()], PREDICTED * form.predicts
    depth = min(decoder.drafter.depth, decoder.drafter.slots, PREDICTED)
    if is_open and depth >= _DEEP and platform() == "cpu":
        slots = min(depth, decoder.drafter.slots_for(width))
    elif is_open and not any(x.prediction for x in requests):
        slots = 0
        if all(x.speculate and not x.constraint for x in requests):
            return Guidance(), []
    anchors = _anchors(rows, width)
    tokens: Any = np.full((width, slots), -1, np.int32)
    is_sure: Any = np.zeros(width, bool)
    is_off: Any = np.zeros(width, bool)
    for row, sequence in rows.items():
        is_off[row] = not sequence.request.speculate
        if sequence.prediction:
            draft = sequence.prediction.draft(sequence.tokens)[:slots]
            tokens[row, : len(draft)] = draft
            is_sure[row] = sequence.prediction.is_sure
    hints = Hints(tokens, is_sure, is_off) if slots or form.pauses else None
    room = most_tokens(decoder, form.capacity)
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
