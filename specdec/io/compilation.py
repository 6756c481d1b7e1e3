"""The persistent compilation cache."""

import os
import warnings
from pathlib import Path

import jax


def cache_folder(name: str) -> Path:
    """A folder of specdec's own in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "specdec", name)


def cache_compilations(folder: str | os.PathLike[str] | None = None) -> None:
    """Keeps compiled programs on disk, so that later processes start quickly.

    By default they go where JAX is already set to put them, or else to `specdec/xla` in the user's
    cache folder. The `specdec` command calls this. A folder that cannot be written only warns.
    """
    path = str(folder or jax.config.values["jax_compilation_cache_dir"] or cache_folder("xla"))
    try:
        if "://" not in path:
            Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        warnings.warn(f"Compiled programs will not be kept: {error}", stacklevel=2)
        return
    jax.config.update("jax_compilation_cache_dir", path)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
