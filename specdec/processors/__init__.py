"""Logits processors and constraints, for `processors=`. Your own subclass `specdec.Processor`."""

from specdec.processors.constraints import Choice, Grammar, JsonSchema, Regex
from specdec.processors.penalties import LogitBias, MinTokens, Penalties
from specdec.processors.reasoning import ThinkingBudget

__all__ = [
    "Choice",
    "Grammar",
    "JsonSchema",
    "LogitBias",
    "MinTokens",
    "Penalties",
    "Regex",
    "ThinkingBudget",
]
