"""Compiles the slice of rounds that `generate` runs with XLA's GPU compiler, from shapes alone.

    make compile-for-gpu FLAGS="--cases=h100:plain,t4:int8 --layers=4"

No GPU is needed. For one round of each case, it prints what the host must do and the bytes that
the kernels move, and it exits with an error if a figure is above its limit. It does without the
launchers' harness, so that its environment needs few packages.
"""

import dataclasses
import functools
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app, flags, logging
from common import gpu_programs, programs, slices
from common.slices import Call
from device_checks.models import block_head
from jax.experimental import topologies

import specdec
from specdec import drafters, verifiers
from specdec.decoding import parallel
from specdec.models import Transformer, random_transformer
from specdec.models.devices import assuming, device_facts
from specdec.models.feed_forward import Experts
from specdec.models.shapes import QWEN3_30B_A3B
from specdec.models.shapes import SHAPES as DENSE
from specdec.models.traffic import bytes_read
from specdec.ops.platforms import tuned
from specdec.pytrees import tree_bytes

CARDS = Path(__file__).resolve().parents[1] / "configs" / "gpus"
TARGETS = {"h100": "llama-3-8b", "t4": "llama-3-1b"}
SHAPES = DENSE | {"qwen3-30b-a3b": QWEN3_30B_A3B}
ENGINE_BYTES, LONGEST = {"h100": 32 << 30, "t4": 4 << 30}, 131_072
LIVE = 1024
"""The tokens that each row is taken to hold."""


class Method(NamedTuple):
    """The limits for one round, and how to decode."""

    driven: int
    waits: int
    traffic: float | None = None
    """The bytes moved, over those of the unquantized weights and the KV cache that it needs."""
    drafter: Callable[[Transformer], specdec.Drafter] = lambda _: drafters.Plain()
    verifier: specdec.Verifier | None = None
    quantize: str | None = None
    capacity: int = 2048
    is_served: bool = False
    """An engine's two rows, with logits processors and top logprobs, in a much larger pool."""
    target: str | None = None
    layer_traffic: float | None = None
    """The same for one layer, with its weights as they are stored."""
    kernels_a_layer: int = 30


def experts(limit: float, slots: int = 0, quantize: str | None = None) -> Method:
    drafter = drafters.Lookup(length=slots) if slots else drafters.Plain()
    shape: Any = {"target": "qwen3-30b-a3b", "quantize": quantize, "layer_traffic": limit}
    # Half-bytes take one more kernel before each product, which reorders its inputs.
    return Method(1, 1, None, lambda _: drafter, kernels_a_layer=32 if quantize else 30, **shape)


def with_draft(kind: Any, quantize: str | None = None) -> Callable[[Transformer], specdec.Drafter]:
    return lambda target: kind(shaped("llama-3-1b", -(-target.config.layers // 2), quantize))


def with_head(target: Transformer) -> specdec.Drafter:
    return drafters.DraftBlock(jax.eval_shape(lambda: block_head(target)))


def free(_: Transformer) -> specdec.Drafter:
    return drafters.Merge([drafters.Lookup(matches=2), drafters.Recycling(nodes=15)], 15)


METHODS = {
    "plain": Method(1, 1, 1.1),
    "int8": Method(1, 1, 0.61, quantize="int8"),
    "int4": Method(1, 1, 0.5, quantize="int4"),
    "long": Method(1, 1, 1.1, capacity=32_768, layer_traffic=1.1),
    "experts": experts(1.15),
    "experts-15": experts(1.5, 15),
    "int4-experts": experts(1.5, 0, "int4"),
    "int4-experts-15": experts(1.5, 15, "int4"),
    "served": Method(1, 1, None, lambda _: drafters.Lookup(), is_served=True),
    "long-served": Method(2, 1, None, free, capacity=LONGEST, is_served=True),
    "free": Method(2, 1, None, free),
    "chain": Method(3, 2, None, with_draft(drafters.DraftModel)),
    "long-int8-chain": Method(3, 2, None, with_draft(drafters.DraftModel, "int8"), capacity=8192),
    "rejection": Method(3, 2, None, with_draft(drafters.DraftModel), verifiers.Rejection()),
    "tree": Method(3, 2, None, with_draft(drafters.DraftTree)),
    "block": Method(2, 1, None, with_head),
}
ALL_CASES = [*(f"h100:{name}" for name in METHODS), "t4:plain", "t4:int8", "t4:long-served"]
QUICK_CASES = [
    *(f"h100:{name}" for name in ("long", "int4", "experts", "experts-15", "chain", "block")),
    "h100:int4-experts-15:triton",
    "t4:plain",
]
KERNELS = ["mosaic", "triton", "xla"]
"""By default the first, which the newest JAX runs. A card without bfloat16 takes the last."""
LIMITS = {"cache copies": 0, "scratch MB": 200}

QUICK = flags.DEFINE_bool("quick", False, "Compile the main cases, with two layers.")
CASES = flags.DEFINE_list(
    "cases", None, f"Each is CARD:METHOD[:KERNELS], of {[*TARGETS]}, {[*METHODS]} and {KERNELS}."
)
TARGET = flags.DEFINE_enum("target", None, list(SHAPES), f"The target's shape. Default: {TARGETS}")
LAYERS = flags.DEFINE_integer("layers", None, "Cuts the target to this many.", lower_bound=2)
GRAPHS = flags.DEFINE_bool("while_in_graphs", False, "Let CUDA graphs hold loops too.")
STEADY = flags.DEFINE_bool("steady_sums", True, "Keep the order of a token's sums in any pass.")
FORMS = flags.DEFINE_enum("forms", "gpu", ["gpu", "cpu"], "With cpu, the limits must fail.")
DUMP = flags.DEFINE_string("dump", None, "Keeps XLA's files, in a new folder here for each case.")


def shaped(name: str, layers: int | None, quantize: str | None = None) -> Transformer:
    layers = min(layers or 999, SHAPES[name].layers)
    config = dataclasses.replace(SHAPES[name], layers=layers, max_context=LONGEST)
    dtype = "bfloat16" if device_facts().has_bfloat16 else "float16"
    return random_transformer(config, dtype=dtype, quantize=quantize, native=False, abstract=True)


@functools.cache
def absent_card(name: str) -> Any:
    description = (CARDS / f"{name}.txtpb").read_text()
    try:
        found = topologies.get_topology_desc(
            "", "cuda", target_config=description, topology="1x1x1"
        )
    except (RuntimeError, NotImplementedError) as error:
        sys.exit(f"JAX has no GPU compiler here. `make compile-for-gpu` installs it. {error}")
    return found.devices[0]


def compile_slice(card: Any, call: Call, dump: Path) -> Any:
    mesh = jax.sharding.Mesh([card], ("card",))
    there = jax.NamedSharding(mesh, jax.P())
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype, sharding=there),
        call[2:],
    )
    options = {
        "xla_dump_to": str(dump),
        "xla_gpu_enable_cub_radix_sort": False,  # It asks for a real device.
        "xla_gpu_disable_gpuasm_optimizations": True,  # They take time, and change no figure.
    }
    if GRAPHS.value:
        options["xla_gpu_enable_command_buffer"] = gpu_programs.GRAPHS_WITH_WHILE
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # Pallas reads the card's kind here.
        return parallel.step.lower(call.program, None, *arguments).compile(options)


def measure(card: str, method: Method, kernels: str | None, dump: Path) -> dict[str, Any]:
    device, name = absent_card(card), TARGET.value or method.target or TARGETS[card]
    facts, layers = device_facts(device), LAYERS.value or (2 if QUICK.value else None)
    kernels = kernels or KERNELS[0 if facts.has_bfloat16 else -1]
    chosen = kernels != "xla" and kernels
    settings = {"forms": FORMS.value, "kernels": chosen, "steady_sums": STEADY.value}
    with assuming(facts), tuned(is_absent=True, **settings):
        target, unquantized = shaped(name, layers, method.quantize), shaped(name, layers)
        sizes = (
            (2, method.capacity, ENGINE_BYTES[card]) if method.is_served else (1, method.capacity)
        )
        plugins = {"drafter": method.drafter(target), "verifier": method.verifier}
        call = slices.call_for(target, *sizes, **plugins)
        compiled = compile_slice(device, call, dump)

    tokens, config = sizes[0] * (plugins["drafter"].slots + 1), target.config
    pools = jax.tree.leaves(call.pools)
    shares = {tree_bytes(x): min(sizes[0] * LIVE / x.shape[2], 1) for x in pools}
    cache = sum(tree_bytes(x) * shares[tree_bytes(x)] for x in jax.tree.leaves(call.pools[0]))
    last = target.params["layers"][-1]
    if isinstance(mixture := config.layer(0).feed_forward, Experts):
        # If each token picks at random. A kernel reads an expert once for every 16 of its rows.
        chosen_share = 1 - (1 - mixture.per_token / mixture.count) ** tokens
        stacks = jax.tree.leaves((last["experts_up"], last["experts_down"]))
        shares |= dict.fromkeys(map(tree_bytes, stacks), chosen_share)
    program = programs.Program(compiled.as_text())
    (thunks,) = dump.glob("*thunk_sequence_after*.txt")
    driven, waits = gpu_programs.host_control(thunks.read_text(), program)
    launches = list(gpu_programs.launches(program, program.main_loop.callee("body"), shares))
    # A layer reaches from one use of its largest matrix to the next layer's.
    largest = max(map(tree_bytes, jax.tree.leaves(last)))
    uses = [i for i, launch in enumerate(launches) if largest in launch.operand_bytes]
    moved = sum(launch.bytes for launch in launches)
    layer = sum(launch.bytes for launch in launches[uses[-2] : uses[-1]])
    layers_read = bytes_read(target, tokens) - tree_bytes(target.params[config.output_table])
    caches = [leaf.shape for leaf in jax.tree.leaves((call.pools, call.state)) if leaf.ndim == 4]
    # Outside the loop too, since a stream enters the program for each round.
    everything = (each for outer in program.outermost for each in program.within(outer))
    copies = (each for each in everything if each.operation in ("copy", "transpose"))
    return {
        "target": name,
        "layers": target.config.layers,
        "driven": driven,
        "waits": waits,
        "kernels": len(launches),
        "kernels a layer": uses[-1] - uses[-2],
        "GB": moved / 1e9,
        "traffic": moved / float(bytes_read(unquantized, tokens) + cache),
        "layer traffic": layer * config.layers / float(layers_read + cache),
        "cache copies": sum(each.makes(caches) for each in copies),
        "scratch MB": round(compiled.memory_analysis().temp_size_in_bytes / 1e6),
    }


def main(argv: list[str]) -> None:
    cases = CASES.value or (QUICK_CASES if QUICK.value else ALL_CASES)
    known = [f"{card}:{method}" for card in TARGETS for method in METHODS]
    pattern = f"({'|'.join(known)})(:({'|'.join(KERNELS)}))?"
    if wrong := argv[1:] + [case for case in cases if not re.fullmatch(pattern, case)]:
        raise app.UsageError(f"Unknown: {wrong}. The cases are {', '.join(known)}.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program leaves no dump.
    logging.set_verbosity(logging.WARNING)
    print(f"One round, compiled with JAX {jax.__version__} and not run.\n")
    faults = []
    for index, case in enumerate(cases):
        card, name, kernels, *_ = *case.split(":"), None
        if DUMP.value:
            Path(DUMP.value).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            "", f"{card}-{name}-", DUMP.value, delete=not DUMP.value
        ) as dump:
            row = {"case": case} | measure(card, METHODS[name], kernels, Path(dump))
        if index == 0:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        cells = (f"{x:.3f}" if isinstance(x, float) else str(x) for x in row.values())
        print(f"| {' | '.join(cells)} |", flush=True)
        own = "driven", "waits", "traffic", "layer traffic", "kernels a layer"
        limits = LIMITS | {x: getattr(METHODS[name], x.replace(" ", "_")) for x in own}
        faults += [
            f"FAULT: {case} has {row[figure]:.4g} for `{figure}`, and the limit is {limit}."
            for figure, limit in limits.items()
            if limit is not None and row[figure] > limit
        ]
    if faults:
        sys.exit("\n".join(faults))
    print("\nEvery figure is within its limit.")


if __name__ == "__main__":
    app.run(main)
