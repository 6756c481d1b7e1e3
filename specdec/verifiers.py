"""Verification rules. `Match` is the default; `Lenient` and `Threshold` are lossy."""

from specdec.decoding.verifiers.block import Block
from specdec.decoding.verifiers.lossy import Lenient, Threshold
from specdec.decoding.verifiers.match import Match, MatchGreedy
from specdec.decoding.verifiers.rejection import Rejection

__all__ = ["Block", "Lenient", "Match", "MatchGreedy", "Rejection", "Threshold"]
