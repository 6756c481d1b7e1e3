"""Speculative decoding for large language models, as one XLA program.

The names listed here are the public API. docs/compatibility.md says what else is public.
"""

from specdec import display, drafters, early_exit, testing, verifiers
from specdec.api import generate, stream
from specdec.contracts import (
    ROOT,
    Context,
    Distributions,
    Drafter,
    History,
    Model,
    ModelInfo,
    Nodes,
    Noise,
    Outcome,
    Proposal,
    Review,
    Sampling,
    Scores,
    Verifier,
)
from specdec.decoding.decode import decode
from specdec.decoding.hosts import join_hosts
from specdec.decoding.loop import Decoded
from specdec.decoding.statistics import Stats
from specdec.early_exit.calibration import calibrate
from specdec.errors import SpecdecError
from specdec.io.compilation import cache_compilations
from specdec.io.loading import load
from specdec.methods.registry import register_method
from specdec.models.wrappers import wrap_flax, wrap_function
from specdec.pytrees import pytree, static
from specdec.results import Piece, Result
from specdec.runtime.stepping import Round, rounds

__all__ = [  # noqa: RUF022
    # Decoding
    "load",
    "generate",
    "stream",
    "decode",
    "rounds",
    "Sampling",
    "Result",
    "Stats",
    "Piece",
    "Round",
    "Decoded",
    "SpecdecError",
    "cache_compilations",
    "join_hosts",
    "display",
    # Methods
    "drafters",
    "verifiers",
    "early_exit",
    "calibrate",
    # Writing your own
    "wrap_function",
    "wrap_flax",
    "Model",
    "ModelInfo",
    "Nodes",
    "Scores",
    "Drafter",
    "Context",
    "History",
    "Noise",
    "Proposal",
    "ROOT",
    "Review",
    "Verifier",
    "Distributions",
    "Outcome",
    "register_method",
    "pytree",
    "static",
    "testing",
]
