"""Speculative decoding for large language models, as one XLA program.

The names listed here are the public API.
"""

from specdec import display, drafters, early_exit, testing, verifiers
from specdec.api import generate, stream
from specdec.contracts import (
    Context,
    Drafter,
    Model,
    Nodes,
    Outcome,
    Proposal,
    Review,
    Sampling,
    Scores,
    Verifier,
)
from specdec.decoding.decode import decode
from specdec.decoding.hosts import join_hosts
from specdec.early_exit.calibration import calibrate
from specdec.errors import SpecdecError
from specdec.io.compilation import cache_compilations
from specdec.io.loading import load
from specdec.models.wrappers import wrap_flax, wrap_function
from specdec.pytrees import pytree, static
from specdec.results import Result
from specdec.runtime.stepping import rounds

__all__ = [  # noqa: RUF022
    # Decoding
    "load",
    "generate",
    "stream",
    "decode",
    "rounds",
    "Sampling",
    "Result",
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
    "Nodes",
    "Scores",
    "Drafter",
    "Context",
    "Proposal",
    "Review",
    "Verifier",
    "Outcome",
    "pytree",
    "static",
    "testing",
]
