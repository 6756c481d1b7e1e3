"""Compiles a slice of rounds with the TPU compiler, from shapes alone. No TPU is needed.

    make compile-for-tpu FLAGS="--target=llama-3-70b --topology=v5e:4x4"

libtpu looks for a cloud metadata server, so this runs only where there is no network. It exits
with an error if a round copies a KV cache, gathers weights or calls the host, if weights are held
twice, if a layer has more than two all-reduces, or if memory runs out.
"""

import dataclasses
import os
import socket
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app, flags
from common import programs, slices
from common.experiment import Experiment
from common.launcher import launch
from common.slices import Call
from jax.experimental import topologies
from jax.sharding import Mesh

from specdec import clock, drafters
from specdec.decoding import paging, parallel
from specdec.models import Transformer, random_transformer
from specdec.models.devices import assuming, device_facts
from specdec.models.placement import device_bytes
from specdec.models.shapes import SHAPES
from specdec.ops.platforms import tuned


class Chip(NamedTuple):
    """As Google publishes it."""

    memory_bytes: int
    bytes_a_second: float
    flops: float
    host: str


CHIPS = {
    "v5e": Chip(16 * 2**30, 819e9, 197e12, "v5litepod-4"),
    "v6e": Chip(32 * 2**30, 1640e9, 918e12, "v6e-4"),
}
GRIDS = {"1x1": 1, "2x2": 4, "2x4": 8, "4x4": 16}
TOPOLOGIES = {f"{kind}:{grid}": chips for kind in CHIPS for grid, chips in GRIDS.items()}
METHODS = {"draft": drafters.DraftModel, "tree": drafters.DraftTree}

LIBTPU = flags.DEFINE_string("libtpu", None, "The path of libtpu.so.", required=True)
TOPOLOGY = flags.DEFINE_enum("topology", "v5e:2x2", list(TOPOLOGIES), "The chips.")
DATA = flags.DEFINE_integer("data", 1, "The size of the mesh's data axis.", lower_bound=1)
TARGET = flags.DEFINE_enum("target", "llama-3-8b", list(SHAPES), "The target's shape.")
DRAFT = flags.DEFINE_enum("draft", "llama-3-1b", list(SHAPES), "The draft's shape.")
LAYERS = flags.DEFINE_integer("layers", None, "Cuts both models to this many.", lower_bound=1)
QUANTIZE = flags.DEFINE_enum("draft_quantize", None, ["int8", "int4"], "The draft's weights.")
SHARD_DRAFT = flags.DEFINE_bool("shard_draft", False, "Split the draft instead of copying it.")
OFFLOAD = flags.DEFINE_bool("offload", False, "Keep the target's layers in host memory.")
METHOD = flags.DEFINE_enum("method", "draft", list(METHODS), "The drafter.")
LENGTH = flags.DEFINE_integer("length", 4, "The draft length.", lower_bound=1)
BATCH = flags.DEFINE_integer("batch_size", 1, "Rows on each data shard.", lower_bound=1)
CAPACITY = flags.DEFINE_integer("capacity", 2048, "Room for prompt and answer.", lower_bound=2)
ACCEPTANCE = flags.DEFINE_float("acceptance", 0.75, "The estimate's acceptance rate.", 0, 1)
HLO = flags.DEFINE_string("hlo", None, "A file for the optimised program.")


def chip() -> Chip:
    return CHIPS[TOPOLOGY.value.partition(":")[0]]


def tpu_mesh() -> Mesh:
    if any(name != "lo" for _, name in socket.if_nameindex()):
        raise app.UsageError("Run this without a network, under `unshare -n`.")
    if not Path(LIBTPU.value).is_file():
        raise app.UsageError(f"{LIBTPU.value} is no file. `make compile-for-tpu` installs libtpu.")
    chips = TOPOLOGIES[TOPOLOGY.value]
    if chips % DATA.value:
        raise app.UsageError(f"--data={DATA.value} does not divide {chips} chips.")
    jax.config.update("jax_platforms", "cpu")
    os.environ.update(
        TPU_LIBRARY_PATH=LIBTPU.value,
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE=chip().host,
        TPU_WORKER_HOSTNAMES="localhost",
    )
    # A host has four chips, and libtpu describes no less.
    topology = topologies.get_topology_desc(TOPOLOGY.value.replace("1x1", "2x2"), "tpu")
    if chips == 1:
        return Mesh([topology.devices[:1]], ("data", "model"))
    return topologies.make_mesh(topology, (DATA.value, chips // DATA.value), ("data", "model"))


def shaped(name: str, **settings: Any) -> Transformer:
    config = dataclasses.replace(SHAPES[name], layers=LAYERS.value or SHAPES[name].layers)
    return random_transformer(config, dtype="bfloat16", native=False, abstract=True, **settings)


def placed(call: Call, mesh: Mesh) -> Call:
    """With the pools and the rows where `parallel.step` leaves them."""

    def on(tree: Any, *axes: str | None) -> Any:
        there = jax.NamedSharding(mesh, jax.P(*axes))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), tree)

    pools = {
        number: on(pool, "data", "model" if pool[0].pool.is_split else None)
        for number, pool in call.pools.items()
    }
    return call._replace(pools=pools, state=on(call.state, "data"))


def pool_shapes(call: Call, number: int) -> list[programs.Shape]:
    """Of each array on one chip."""
    return [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(call.pools[number])]


def pass_seconds(model: Transformer, caches: list[programs.Shape], tokens: int) -> float:
    """The slower of reading and multiplying, with half-full caches and free collectives."""
    read = {k: v for k, v in model.params.items() if k != "embedding" or model.config.tied_head}
    weights = sum(np.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(read))
    cache_bytes = sum(2 * heads * depth for _, heads, _, depth in caches)
    cache_bytes *= BATCH.value * CAPACITY.value / 2
    reading = (device_bytes(read) + cache_bytes) / chip().bytes_a_second
    return max(reading, 2 * weights * tokens * BATCH.value / chip().flops)


def main(_: Experiment) -> None:
    mesh = tpu_mesh()
    with assuming(device_facts(mesh.devices.flat[0])), tuned(forms="tpu", is_absent=True):
        audit(mesh)


def audit(mesh: Mesh) -> None:
    target = shaped(TARGET.value, mesh=mesh, on_host=OFFLOAD.value)
    draft = shaped(DRAFT.value, mesh=mesh, replicate=not SHARD_DRAFT.value, quantize=QUANTIZE.value)
    drafter = METHODS[METHOD.value](draft, length=LENGTH.value)
    rows = BATCH.value * DATA.value
    call = placed(slices.call_for(target, rows, CAPACITY.value, drafter=drafter), mesh)

    watch = clock.Stopwatch()
    try:
        compiled: Any = parallel.step.lower(*call).compile()
    except jax.errors.JaxRuntimeError as error:
        sys.exit(f"FAULT: the TPU compiler refused the program. {error}")
    wall, cpu = watch.seconds, watch.cpu_seconds
    hlo, memory = compiled.as_text(), compiled.memory_analysis()
    if HLO.value:
        Path(HLO.value).write_text(hlo)

    caches = pool_shapes(call, paging.TARGET), pool_shapes(call, paging.DRAFTER)
    matrices = [leaf for leaf in jax.tree.leaves((target, draft)) if leaf.ndim == 2]
    weights = [x.shape for x in matrices] + [x.sharding.shard_shape(x.shape) for x in matrices]
    one_round = programs.instructions(hlo)
    faults = programs.faults(one_round, [*caches[0], *caches[1]], weights)
    # XLA moves these out of the loop where it can, and then keeps a second copy of the weights.
    faults += {
        f"needs a second copy of weights: {each.operation} to {each.result:.80}"
        for each in programs.instructions(hlo, in_loop=False)
        if each.operation in ("copy", "all-gather", "all-gather-start") and each.makes(weights)
    }
    total = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    total -= memory.alias_size_in_bytes
    # Two for each layer, and one for the embedding.
    all_reduces = programs.collectives(one_round).get("all-reduce", 0)
    if not SHARD_DRAFT.value and all_reduces > 2 * target.config.layers + 1:
        faults.append(f"has {all_reduces} all-reduces, more than two a layer")
    if total > chip().memory_bytes:
        faults.append("needs more memory than a chip has")

    print(f"{TARGET.value} with {DRAFT.value} on {TOPOLOGY.value}, mesh {dict(mesh.shape)}")
    print(f"Compiled, not run, with JAX {jax.__version__}: {wall:.0f} s, {cpu:.0f} s of CPU time")
    print(
        f"Memory on a chip: {total / 1e9:.2f} GB of {chip().memory_bytes / 1e9:.1f}: "
        f"target {device_bytes(target) / 1e9:.2f}, draft {device_bytes(draft) / 1e9:.2f}, "
        f"KV caches and rows {memory.alias_size_in_bytes / 1e9:.2f}, "
        f"temporaries {memory.temp_size_in_bytes / 1e9:.2f}"
    )
    print(f"Collectives in a round of {target.config.layers} layers:", end=" ")
    print(programs.collectives(one_round))
    if not OFFLOAD.value:
        plain = pass_seconds(target, caches[0], 1)
        verification = pass_seconds(target, caches[0], drafter.slots + 1)
        round_seconds = verification + LENGTH.value * pass_seconds(draft, caches[1], 1)
        tokens = sum(ACCEPTANCE.value**depth for depth in range(LENGTH.value + 1))
        print(
            f"ESTIMATE, a roofline with free collectives: a row gets at most {1 / plain:.0f} "
            f"tokens/s plainly, and {tokens / round_seconds:.0f} with a chain that has an assumed "
            f"acceptance rate of {ACCEPTANCE.value}"
        )
    if faults:
        sys.exit("\n".join(f"FAULT: a round {fault}" for fault in faults))
    print("A round copies no KV cache, gathers no weights and never calls the host.")


if __name__ == "__main__":
    # A cached program would hide the compiler's time, and its refusals.
    launch(main, quick={"layers": 2, "data": 2}, cache_compilations=False)
