"""What the methods `draft` and `tree` make of a head that `--draft` names."""

import functools
from collections.abc import Callable
from typing import Any

from specdec.checkpoints.drafts import load_draft
from specdec.checkpoints.loading import load
from specdec.contracts import Drafter, Model
from specdec.drafters import lengths
from specdec.drafters.adaptive.loading import drafter_for
from specdec.errors import SpecdecError
from specdec.methods.parts import Parts
from specdec.models.heads import Heads


class Loader:
    """`specdec.load` for a command that builds several set-ups. Nothing is loaded twice."""

    def __init__(self, loader: Callable[..., Model] = load) -> None:
        self._model = functools.cache(loader)
        self._heads: dict[tuple[Any, ...], tuple[Model, Any]] = {}

    def __call__(self, name: str, **options: Any) -> Model:
        return self._model(name, **options)

    def head(self, name: str, target: Model, quantize: str | None) -> Any:
        if (key := (name, id(target), quantize)) not in self._heads:
            # The target is kept too, so that no other object gets its id.
            self._heads[key] = target, load_draft(name, target, quantize=quantize)
        return self._heads[key][1]


def or_head(build: Callable[[Parts], Drafter], **fixed: Any) -> Callable[[Parts], Drafter]:
    """`build` for draft models. A head gets its own drafter, with the options `fixed`."""

    def build_either(parts: Parts) -> Drafter:
        if not any(isinstance(draft, Heads) for draft in parts.drafts):
            return build(parts)
        if len(parts.drafts) > 1 or parts.options.get("lookup"):
            raise SpecdecError(
                "A head reads the target's hidden states, so it cannot be part of a chain of "
                "drafts. Name it alone in --draft. method=auto merges it with lookup."
            )
        options = parts.given(length="length", nodes="nodes") | _rule(parts) | parts.settings
        return drafter_for(parts.drafts[0], **fixed | options)

    return build_either


def _rule(parts: Parts) -> dict[str, float]:
    rule = parts.options.get("rule", "fixed")
    if rule == "fixed":
        return {}
    if rule != "confidence" or not getattr(parts.drafts[0], "confidence_inputs", 0):
        raise SpecdecError(
            f"rule={rule} does not apply to this head. A DSpark head takes rule=confidence, and "
            "method=auto sizes any head's draft by its cost."
        )
    return {"min_confidence": lengths.Confidence(**parts.given(threshold="confidence")).threshold}
