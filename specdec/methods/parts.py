"""What a method is built from: the loaded models, and the options that were set."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specdec.checkpoints.drafts import load_draft
from specdec.contracts import Model
from specdec.drafters import CorpusIndex, Costs, Memory, lengths


@dataclasses.dataclass(frozen=True)
class Parts:
    """`options` holds the flags that were set, and `settings` the drafter's other fields."""

    target: Model
    drafts: Sequence[Model]
    """Largest first."""
    batch_size: int
    options: Mapping[str, Any]
    generating: Mapping[str, Any]
    """The arguments of `generate` that all methods share."""
    settings: dict[str, Any]

    def given(self, **names: str) -> dict[str, Any]:
        """Keyword arguments: `given(block="length")` passes `length`, if set, as `block`."""
        options = dict(self.options)
        if "length" in options:
            options["length"] = options["length"][0]
        return {name: options[option] for name, option in names.items() if option in options}

    def loaded(self) -> dict[str, Any]:
        """What the flags load, by the names of the parameters that receive it."""
        found = {"target": self.target, "batch_size": self.batch_size} | self.length_rule()
        found |= dict.fromkeys(("model", "draft"), self.drafts[0]) if self.drafts else {}
        return found | {key: self.file(key) for key in FILES if key in self.options}

    def file(self, option: str) -> Any:
        """What one of `FILES` names, or None if it is not set."""
        return FILES[option](self.options[option], self.target) if option in self.options else None

    def length_rule(self) -> dict[str, Any]:
        """The `rule` argument, and more room by default for a rule that can stop early."""
        if (name := self.options.get("rule")) is None:
            return {}
        return {"rule": RULES[name](self)} | ({} if name == "fixed" else {"length": 12})


FILES: dict[str, Callable[[str, Model], Any]] = {
    "heads": load_draft,
    "index": lambda path, _: CorpusIndex.load(path),
    "memory": Memory.load,
}

RULES: dict[str, Callable[[Parts], lengths.Fixed]] = {
    "fixed": lambda parts: lengths.Fixed(),
    "heuristic": lambda parts: lengths.Heuristic(),
    "confidence": lambda parts: lengths.Confidence(**parts.given(threshold="confidence")),
    "cost": lambda parts: lengths.CostAware(
        Costs.measure(parts.target, parts.drafts[0], batch_size=parts.batch_size)
    ),
}
