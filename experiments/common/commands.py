"""What it takes to run specdec's commands in processes of their own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from huggingface_hub import constants

from specdec.checkpoints.hub import find_checkpoint
from specdec.storage.store import cache_folder
from specdec.text.tokenizer import Tokenizer


def specdec_command(name: str, /, **flags: Any) -> list[str]:
    """A flag that is None is left out."""
    given = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    return [sys.executable, "-m", "specdec", name, *given]


def download(target: str, draft: str) -> Tokenizer:
    """Fetches the checkpoints, so that no timing includes that. Returns the target's tokenizer."""
    if draft:
        find_checkpoint(draft, None, vet=str)
    return Tokenizer.from_folder(find_checkpoint(target, None, vet=str))


@contextlib.contextmanager
def with_empty_cache() -> Iterator[dict[str, str]]:
    """Environment variables that give commands a new cache folder in place of the user's."""
    # Beside the user's cache, since the usual temporary folder may lie in memory.
    (parent := cache_folder("experiments")).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        variables = os.environ | {"XDG_CACHE_HOME": folder, "HF_HOME": constants.HF_HOME}
        for name in ("SPECDEC_KEEP", "JAX_COMPILATION_CACHE_DIR"):
            variables.pop(name, None)
        # pip compiles the modules that it installs, which takes longer than importing them.
        if variables.pop("PYTHONDONTWRITEBYTECODE", None):
            variables.setdefault("PYTHONPYCACHEPREFIX", os.path.join(folder, "bytecode"))
            command = [*specdec_command("generate"), "--help"]
            subprocess.run(command, env=variables, capture_output=True, check=True)
        yield variables
