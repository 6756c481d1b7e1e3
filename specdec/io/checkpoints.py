"""Training checkpoints, through orbax. Import this lazily: orbax is slow to load."""

from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from specdec.errors import SpecdecError


class Checkpoints:
    """The newest state of a run. A new one appears whole before the old one is deleted."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    @property
    def step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: Any) -> None:
        try:
            self._manager.save(step, args=ocp.args.StandardSave(state), force=True)
        except ValueError as error:  # How tensorstore reports a full disk.
            raise OSError(f"{error!s:.300}") from error

    def restore(self, like: Any) -> Any:
        """The newest state, with the structure and the shardings of `like`."""
        try:
            return self._manager.restore(self.step, args=ocp.args.StandardRestore(like))
        except Exception as error:  # orbax and tensorstore raise many kinds.
            raise SpecdecError(
                f"Cannot read the checkpoint in {self._folder}: {error!s:.300}. Restore it from a "
                "backup, or delete that folder to train from the start."
            ) from error

    def close(self) -> None:
        self._manager.close()
