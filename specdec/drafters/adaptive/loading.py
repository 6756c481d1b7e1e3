"""Turns a checkpoint into the drafter that suits it."""

import dataclasses
import os
from typing import Any

from specdec.checkpoints.drafts import load_draft
from specdec.contracts import Drafter, Model
from specdec.decoding.decode import check_plugin
from specdec.drafters.assistant import Assistant
from specdec.drafters.common.head_based import HeadBased
from specdec.drafters.draft_block import DraftBlock
from specdec.drafters.draft_model import DraftModel
from specdec.drafters.draft_tree import DraftTree
from specdec.drafters.eagle import Eagle
from specdec.drafters.medusa import Medusa
from specdec.errors import SpecdecError
from specdec.models.heads import Heads

_HEAD_DRAFTERS: tuple[type[HeadBased], ...] = (DraftBlock, Assistant, Eagle, Medusa)


def load(
    name_or_folder: str | os.PathLike[str],
    target: Model,
    *,
    quantize: str | None = "auto",
    revision: str | None = None,
    taps: tuple[int, ...] | None = None,
    strict: bool = True,
    **options: Any,
) -> Drafter:
    """Loads a head or a draft model, and gives the drafter that runs it. See docs/heads.md.

    The draft lies on the target's devices, and uses the CPU kernels if the target does.

    Args:
        name_or_folder: A hub name or a folder. The target's own name gives its built-in head.
        target: The model to draft for.
        quantize: As in `specdec.load`. "auto" is int8 for a published head on the CPU kernels,
            and None otherwise. It never changes the output.
        revision: A branch, tag or commit on the hub.
        taps: Replaces the hidden states that a head's config names. Tap `i` follows `i` layers.
        strict: False accepts a target of the right shape, whatever its name and weights.
        **options: The drafter's fields, such as `nodes`, `length`, `branching` and `beam`.
            `length=K, branching=1` is a fixed chain of `K` draft tokens.
    """
    check_plugin("The target", target, Model, "specdec.load(name)")
    settings: Any = {"quantize": quantize, "revision": revision, "taps": taps, "strict": strict}
    drafter = drafter_for(load_draft(name_or_folder, target, **settings), **options)
    drafter.check(target)
    return drafter


def drafter_for(draft: Model | Heads, **options: Any) -> Drafter:
    """The drafter for a loaded head or draft model. It grows a tree unless `branching` is 1."""
    kind: Any = DraftTree
    if isinstance(draft, Heads):
        kind = next((each for each in _HEAD_DRAFTERS if each.takes(draft)), None)
        if kind is None:
            raise SpecdecError(
                f"No drafter takes {draft.kind} heads. Pass them to their own class, after "
                "specdec.load."
            )
    elif options.get("branching") == 1 and not options.keys() & {"nodes", "beam", "floor"}:
        kind = DraftModel
        del options["branching"]
    fields: Any = {field.name: field.default for field in dataclasses.fields(kind)[1:]}
    if unknown := sorted(options.keys() - fields.keys()):
        raise SpecdecError(
            f"{kind.__name__} has no option {unknown[0]!r}. Its options are {', '.join(fields)}."
        )
    is_chain, length = options.get("branching") == 1, options.get("length", fields.get("length"))
    if isinstance(length, int) and isinstance(fields.get("nodes"), int):
        options.setdefault("nodes", length if is_chain else max(length, fields["nodes"]))
    if is_chain and "beam" in fields:
        options.setdefault("beam", 1)
    return kind(draft, **options)


def draft_of(draft: Any) -> Any:
    """The head or the model of a drafter that `load` gave. Anything else stays as it is."""
    if isinstance(draft, HeadBased):
        return draft.heads
    return draft.model if isinstance(draft, DraftTree | DraftModel) else draft
