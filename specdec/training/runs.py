"""A run's folder: which run it belongs to, its lock, and its metrics."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from jax.experimental import multihost_utils

from specdec.checkpoints.hub import CONFIG
from specdec.checkpoints.saved import MANIFEST, read_manifest, write_manifest
from specdec.errors import SpecdecError, check_type
from specdec.io.files import read_json
from specdec.models import Transformer
from specdec.models.heads import Heads, Signature
from specdec.storage.atomic import atomic_write
from specdec.storage.identity import (
    Flexible,
    arrays_digest,
    as_json,
    differences,
    field_values,
    stable_repr,
)

METRICS = "metrics.jsonl"
TOTALS = ("step", "examples", "tokens", "seconds", "cpu_seconds")
"""What a step's record sums over the run so far. The first three are whole numbers."""
_LOCK = ".lock"


def is_writer() -> bool:
    """With several processes, the first writes all files but the checkpoints."""
    return jax.process_index() == 0


def wait_for_all() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("specdec")


def identify(part: Any) -> Any:
    """The identity of a plug-in. A model is known by its config and its weights."""
    if isinstance(part, Transformer):
        return _identify_model(part)
    if isinstance(part, Heads):
        return arrays_digest(part)
    if dataclasses.is_dataclass(part):
        return {"kind": type(part).__name__} | field_values(part, identify)
    if isinstance(part, str | None):
        return part
    values = np.asarray(part)
    return values.tolist() if values.size < 64 else hashlib.sha256(values.tobytes()).hexdigest()


def _identify_model(model: Transformer) -> Flexible:
    config, sample = model.config, np.array(Signature.of(model).sample, np.float32).tobytes()

    def digest(context: int) -> str:
        described = stable_repr(dataclasses.replace(config, max_context=context))
        return hashlib.sha256(described.encode() + sample).hexdigest()[:16]

    # Runs up to release 0.1.0 stored the first part alone, which covers a sample of the weights.
    earlier = [digest(config.max_context)]
    if config.rope and config.rope.stretch and model.info.folder:
        # Release 0.1.0 took the context as declared, though rope scaling extends it.
        declared = read_json(Path(model.info.folder, CONFIG)).get("max_position_embeddings")
        if declared:
            earlier.append(digest(declared))
    return Flexible(f"{earlier[0]} {arrays_digest(model.params)}", "|".join(earlier))


@contextlib.contextmanager
def claim(out: str | os.PathLike[str], identity: Mapping[str, Any]) -> Iterator[Path]:
    """Holds a folder that is new, empty, or left by a run with the same `identity`."""
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise SpecdecError(f"out must name a folder, not {out!r:.60}.")
    folder = Path(out).expanduser()
    try:
        with contextlib.ExitStack() as stack:
            if is_writer():
                folder.mkdir(parents=True, exist_ok=True)
                # Before the lock too, so that a folder that is refused gains no lock file.
                _check_owner(folder, identity)
                stack.enter_context(filelock.FileLock(folder / _LOCK, timeout=0))
                if not _check_owner(folder, identity):
                    write_manifest(folder, finished=False, run=as_json(identity))
            wait_for_all()
            yield folder
    except filelock.Timeout:
        raise SpecdecError(
            f"Another process is using {out}. Wait, or name another folder."
        ) from None
    except OSError as error:
        raise SpecdecError(
            f"Cannot write to {out}: {error}. Check the path and the free space, and start again."
        ) from error


def is_finished(folder: Path) -> bool:
    return bool(read_manifest(folder).get("finished"))


def finish(folder: Path) -> None:
    if is_writer():
        write_manifest(folder, finished=True, run=read_manifest(folder)["run"])
    wait_for_all()


def read_metrics(out: str | os.PathLike[str]) -> list[dict[str, float]]:
    """A record for each step. A last line that a kill cut short is left out."""
    check_type("out", out, str | os.PathLike, "a path")
    path = Path(out).expanduser() / METRICS
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return records


def keep_metrics(folder: Path, steps: int) -> None:
    """Forgets the steps that came after the checkpoint."""
    kept = "".join(json.dumps(r) + "\n" for r in read_metrics(folder) if r["step"] <= steps)
    with atomic_write(folder / METRICS) as partial:
        partial.write_text(kept)


def append_metrics(folder: Path, record: Mapping[str, float]) -> None:
    with (folder / METRICS).open("a") as file:
        file.write(json.dumps(record) + "\n")


def _check_owner(folder: Path, identity: Mapping[str, Any]) -> bool:
    """Whether the run has begun before."""
    manifest = read_manifest(folder)
    remedy = "It is left as it is. Name another folder, or delete this one."
    if not manifest:
        if {path.name for path in folder.iterdir()} - {_LOCK, f".{MANIFEST}.partial"}:
            raise SpecdecError(f"{folder} holds other files. {remedy}")
        return False
    stored = manifest["run"] if isinstance(manifest.get("run"), dict) else {}
    for name, (old, new) in differences(stored, identity).items():
        raise SpecdecError(
            f"{folder} holds another run: its {name} is {old!r:.160}, not {new!r:.160}. {remedy}"
        )
    return True
