"""Speculative decoding for large language models, as one XLA program.

The names listed here are the public API. docs/compatibility.md says what else is public.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

# Type checkers and the manual read these imports. At run time, `_HOMES` stands in for them.
if TYPE_CHECKING:
    from specdec import display, drafters, early_exit, processors, testing, verifiers
    from specdec.api import generate, stream
    from specdec.checkpoints.loading import load
    from specdec.contracts import (
        ROOT,
        Context,
        Distributions,
        Drafter,
        DrafterWrapper,
        History,
        Model,
        ModelInfo,
        Nodes,
        Noise,
        Outcome,
        Processor,
        Proposal,
        Review,
        Sampling,
        Scores,
        Source,
        Verifier,
    )
    from specdec.decoding.decode import decode
    from specdec.decoding.hosts import join_hosts
    from specdec.decoding.shared import SharedState
    from specdec.decoding.state import Decoded
    from specdec.decoding.statistics import Stats
    from specdec.early_exit.calibration import calibrate
    from specdec.errors import SpecdecError
    from specdec.io.audio import Audio
    from specdec.methods.registry import register_method
    from specdec.models.wrappers import wrap_flax, wrap_function
    from specdec.pytrees import pytree, static
    from specdec.results import Piece, Result, Score
    from specdec.runtime.engine import Engine
    from specdec.runtime.rounds import Round, rounds
    from specdec.runtime.scoring import score
    from specdec.storage.compilation import cache_compilations
    from specdec.text.replies import Reply, ToolCall

__all__ = [  # noqa: RUF022
    # Decoding
    "load",
    "generate",
    "stream",
    "Engine",
    "SharedState",
    "decode",
    "rounds",
    "score",
    "processors",
    "Sampling",
    "Audio",
    "Source",
    "Result",
    "Stats",
    "Piece",
    "Reply",
    "ToolCall",
    "Score",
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
    "DrafterWrapper",
    "Context",
    "History",
    "Noise",
    "Proposal",
    "ROOT",
    "Review",
    "Verifier",
    "Distributions",
    "Outcome",
    "Processor",
    "register_method",
    "pytree",
    "static",
    "testing",
]

# Before anything can start JAX, which sizes its pool of threads once.
importlib.import_module(f"{__name__}.limits").limit_threads()

# Each module is imported when one of its names is first used, so a command pays only for its own.
_HOMES = {
    "api": "generate stream",
    "contracts": "ROOT Context Distributions Drafter DrafterWrapper History Model ModelInfo Nodes "
    "Noise Outcome Processor Proposal Review Sampling Scores Source Verifier",
    "decoding.decode": "decode",
    "decoding.hosts": "join_hosts",
    "decoding.shared": "SharedState",
    "decoding.state": "Decoded",
    "decoding.statistics": "Stats",
    "early_exit.calibration": "calibrate",
    "errors": "SpecdecError",
    "io.audio": "Audio",
    "storage.compilation": "cache_compilations",
    "checkpoints.loading": "load",
    "methods.registry": "register_method",
    "models.wrappers": "wrap_flax wrap_function",
    "pytrees": "pytree static",
    "results": "Piece Result Score",
    "text.replies": "Reply ToolCall",
    "runtime.engine": "Engine",
    "runtime.scoring": "score",
    "runtime.rounds": "Round rounds",
}

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        module = f"{__name__}.{name}"
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(module):
            return importlib.import_module(module)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
