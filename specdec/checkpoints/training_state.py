"""Training checkpoints, through orbax. Import this lazily: orbax is slow to load."""

import contextlib
import errno
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from specdec.checkpoints.export import to_host
from specdec.errors import SpecdecError
from specdec.storage.atomic import SAVING


class Checkpoints:
    """The newest state of a run. A new one appears whole before the old one is deleted."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        with self._reading(but=OSError):
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    @property
    def step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: Any) -> None:
        args, metadata = ocp.args.StandardSave(state), {"crc32": _checksums(state)}
        SAVING.set()
        cause = None
        try:
            self._manager.save(step, args=args, force=True, custom_metadata=metadata)
        except (OSError, ValueError) as error:  # tensorstore reports a full disk as the latter.
            causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
            cause = next((each for each in causes if each in str(error)), None)
            raise OSError(cause or f"{error!s:.300}") from error
        finally:
            if cause is None:
                SAVING.clear()

    def restore(self, like: Any) -> Any:
        """The newest state, with the structure and the shardings of `like`."""
        with self._reading():
            state = self._manager.restore(self.step, args=ocp.args.StandardRestore(like))
            metadata: Any = self._manager.metadata(self.step)
            # orbax does not check the arrays. The checkpoints of release 0.1.0 have no checksums.
            if stored := (metadata.custom_metadata or {}).get("crc32"):
                for name, checksum in _checksums(state).items():
                    if stored.get(name) != checksum:
                        raise ValueError(f"it is damaged, since {name} does not match its checksum")
        return state

    def close(self) -> None:
        self._manager.close()

    @contextlib.contextmanager
    def _reading(self, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except but:
            raise
        except Exception as error:  # orbax and tensorstore raise many kinds.
            raise SpecdecError(
                f"Cannot read the checkpoint in {self._folder}: {error!s:.300}. Restore it from a "
                "backup, or delete that folder to train from the start."
            ) from error


def _checksums(state: Any) -> dict[str, int]:
    """Of whole arrays, so that they hold under another sharding."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): zlib.crc32(to_host(leaf).tobytes())
        for path, leaf in jax.tree.leaves_with_path(state)
    }
