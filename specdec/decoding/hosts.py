"""Several processes that run one program. All of them must make the same calls."""

import hashlib
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from specdec.decoding.loop import Decoder
from specdec.errors import SpecdecError, check_integer
from specdec.models.sharding import mesh_of

JOIN_SECONDS = 300
SILENCE_SECONDS = 30


def join_hosts(
    coordinator: str,
    processes: int | None = None,
    process_id: int | None = None,
    *,
    silence_seconds: int = SILENCE_SECONDS,
) -> None:
    """Joins a `jax.distributed` job. Call it before anything else touches a device.

    Args:
        coordinator: "HOST:PORT" of process 0, which listens on that address only. With "auto", JAX
            asks the cluster (a TPU pod, Slurm, Open MPI) for all three settings.
        processes: How many processes there are.
        process_id: This one's number, from 0.
        silence_seconds: When a process has been silent for this long, the others end with an error.
    """
    check_integer("silence_seconds", silence_seconds, 2)
    settings: dict[str, Any] = {}
    if coordinator != "auto" or (processes, process_id) != (None, None):
        address = re.fullmatch(r"\S+:([0-9]{1,5})", str(coordinator))
        if not (address and 0 < int(address[1]) < 2**16) or None in (processes, process_id):
            raise SpecdecError(
                "Several hosts need coordinator=HOST:PORT with processes and process_id, or "
                f"coordinator=auto alone, not {coordinator!r:.60}, {processes} and {process_id}."
            )
        check_integer("processes", processes, 1)
        check_integer("process_id", process_id, 0, (processes or 0) - 1)
        settings = {
            "coordinator_address": coordinator,
            "coordinator_bind_address": coordinator,
            "num_processes": processes,
            "process_id": process_id,
            "cluster_detection_method": "deactivate",
        }
    try:
        jax.distributed.initialize(
            initialization_timeout=JOIN_SECONDS,
            heartbeat_timeout_seconds=silence_seconds,
            shutdown_timeout_seconds=silence_seconds,
            **settings,
        )
    except (ValueError, RuntimeError) as error:
        raise SpecdecError(
            f"Cannot join the hosts at {coordinator}: {str(error).rstrip('.'):.300}. Check the "
            "address, and join before loading a model."
        ) from error
    # JAX stores programs on process 0 only. On GPUs, the others would then compile alone, and wait
    # a day for its share of the autotuning. A folder of the user's own choice may be a shared one.
    if Path(jax.config.values["jax_compilation_cache_dir"] or "").match("specdec/xla"):
        jax.config.update("jax_compilation_cache_dir", None)


def from_first_host(models: Any, values: np.ndarray) -> np.ndarray:
    """Process 0's `values` if the models span several hosts: seeds and timings must agree."""
    if not spans_hosts(models):
        return values
    # As bytes, since JAX would narrow 64-bit numbers.
    shared = multihost_utils.broadcast_one_to_all(values.reshape(-1).view(np.uint8))
    return np.asarray(shared, np.uint8).view(values.dtype).reshape(values.shape)


def check_same_on_hosts(decoder: Decoder, request: Any) -> None:
    """Hosts that differ in these would wait for each other forever, or mix answers."""
    if not spans_hosts(decoder):
        return
    summary = ascii((_settings(decoder), request)).encode()
    digest = np.frombuffer(hashlib.sha256(summary).digest(), np.uint8)
    if (multihost_utils.process_allgather(digest) != digest).any():
        raise SpecdecError(
            "The hosts were given different prompts or settings. Give each the same ones."
        )


def _settings(decoder: Decoder) -> list[Any]:
    """Static fields and weights are not compared: a function's text differs between processes."""
    drafter, leaves = decoder.drafter, jax.tree.leaves(decoder)
    return [
        [type(part).__name__ for part in (decoder.target, drafter, decoder.verifier)],
        (drafter.slots, drafter.depth),
        [x if isinstance(x, int | float) else (x.shape, x.dtype.name) for x in leaves],
    ]


def spans_hosts(models: Any) -> bool:
    mesh = mesh_of(models) if jax.process_count() > 1 else None
    return isinstance(mesh, Mesh) and mesh.is_multi_process
