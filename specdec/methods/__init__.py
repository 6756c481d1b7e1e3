"""The registry of named methods, and the set-up that flags and config files share."""

from specdec.methods.registry import METHODS, VERIFIERS

__all__ = ["METHODS", "VERIFIERS"]
