"""Times whole commands, from their launch to their exit."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from huggingface_hub import constants

from specdec import SpecdecError, clock
from specdec.storage.store import cache_folder

SPECDEC = (sys.executable, "-m", "specdec", "generate")


@dataclasses.dataclass(frozen=True)
class Launch:
    answer: str
    first_token: float
    """Like `whole`, in seconds since the launch."""
    whole: float


class Launcher:
    """Runs commands with a cache folder of their own, so that the user's is not involved."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.variables = os.environ | {"XDG_CACHE_HOME": str(folder), "HF_HOME": constants.HF_HOME}
        for name in ("SPECDEC_KEEP", "JAX_COMPILATION_CACHE_DIR"):
            self.variables.pop(name, None)
        # pip compiles the modules that it installs, which takes longer than importing them.
        if self.variables.pop("PYTHONDONTWRITEBYTECODE", None):
            self.variables.setdefault("PYTHONPYCACHEPREFIX", str(folder / "bytecode"))
            self.run([*SPECDEC, "--help"])

    def run(self, command: Sequence[object], echo: str = "") -> Launch:
        """`echo` is what the command prints before its answer."""
        output, first_token, skipped = b"", None, len(echo.encode())
        words = [str(word) for word in command]
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
            watch = clock.Stopwatch()
            with subprocess.Popen(words, env=self.variables, **streams) as child:
                while chunk := child.stdout.read1():
                    output += chunk
                    if first_token is None and output[skipped:].strip():
                        first_token = watch.seconds
            whole = watch.seconds
            if child.returncode or first_token is None:
                errors.seek(0)
                raise SpecdecError(f"{words[0]} gave no answer:\n{errors.read()[-2000:]}")
        return Launch(output[skipped:].decode(errors="replace").strip(), first_token, whole)

    def run_warm(self, command: Sequence[object], echo: str = "") -> Launch:
        """Runs it twice if it adds to the cache, as a prompt of a new length does."""
        kept = set(self._folder.glob("specdec/*/*"))
        launch = self.run(command, echo)
        return launch if set(self._folder.glob("specdec/*/*")) == kept else self.run(command, echo)


@contextlib.contextmanager
def with_empty_cache() -> Iterator[Launcher]:
    # Beside the user's cache, since the usual temporary folder may lie in memory.
    (parent := cache_folder("experiments")).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Launcher(Path(folder))
