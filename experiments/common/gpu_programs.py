"""Reads a loop that was compiled for a GPU: what its host must do, and what its kernels move."""

import collections
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from common.programs import Instruction, Program

GRAPHS_WITH_WHILE = (
    "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE"
)
"""XLA's default kinds of command in a CUDA graph, and loops."""

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_PICKS = {"gather", "slice", "dynamic-slice"}
_UPDATES = {"scatter": 2, "dynamic-update-slice": 1}  # The operand that has the new entries.
_READS_ALL = {"dot", "reduce", "reduce-window", "sort", "custom-call"}


class Launch(NamedTuple):
    bytes: float
    """What the kernel reads and writes, as if no cache kept any of it for the next one."""
    operand_bytes: list[float]


def host_control(thunks: str, program: Program) -> tuple[int, int]:
    """How many loops and branches the host drives, and at how many of them it waits for the device.

    `thunks` is XLA's dump of what the host runs. It drives all that is outside every CUDA graph.
    """
    outside: collections.Counter[str] = collections.Counter()
    graph_indent = math.inf
    for indent, kind in re.findall(r"^( *)\d+: k(\w+)", thunks, re.MULTILINE):
        if len(indent) <= graph_indent:
            graph_indent = len(indent) if kind == "CommandBuffer" else math.inf
            outside[kind] += 1
    if not outside:
        raise ValueError("This XLA writes its list of thunks in another form.")
    loops = [each for each in program.within(program.main_loop) if each.operation == "while"]
    unbounded = sum(_trip_count(each) is None for each in loops)
    branches = outside["Conditional"]
    return outside["While"] + branches, min(outside["While"], unbounded) + branches


def launches(program: Program, computation: str, shares: Mapping[float, float]) -> Iterator[Launch]:
    """In order, by the path through the branches that moves the most bytes.

    A loop that ends by its data counts as not running, which holds for a draft model's catching up.
    `shares` has the part that a Pallas kernel reads of a pool or of experts, by the array's bytes.
    """
    scope = program.computations[computation]
    for each in scope.values():
        if each.operation == "while":
            yield from list(launches(program, each.callee("body"), shares)) * (
                _trip_count(each) or 0
            )
        elif each.operation in ("conditional", "call"):
            paths = (list(launches(program, name, shares)) for name in program.callees(each))
            yield from max(paths, key=lambda path: sum(launch.bytes for launch in path))
        elif each.operation not in _NO_KERNEL:
            operands = [scope[name].bytes for name in each.operands]
            if each.operation == "fusion":
                yield Launch(_moved(program.computations[each.callee("calls")]), operands)
            else:
                # A library call also returns its workspace, as bytes.
                results = [n * size for n, size in each.arrays if size > 1 or len(each.arrays) == 1]
                is_kernel = re.search(r'target="[^"]*(triton|mosaic_gpu)', each.details)
                read = [size * (shares.get(size, 1) if is_kernel else 1) for size in operands]
                yield Launch(sum(read) + sum(results), operands)


def _trip_count(loop: Instruction) -> int | None:
    found = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.details)
    return int(found[1]) if found else None


def _moved(body: dict[str, Instruction]) -> float:
    """A fusion's bytes. From its results back, it finds the share of each value that is touched."""
    root = next(reversed(body.values()))
    results = [body[name] for name in root.operands] if root.operation == "tuple" else [root]
    shares: dict[str, float] = collections.defaultdict(float)
    moved = 0.0
    for result in results:
        while result.operation == "bitcast":
            result = body[result.operands[0]]
        shares[result.name] = 1
        is_in_place = result.operation in _UPDATES
        moved += (
            body[result.operands[_UPDATES[result.operation]]] if is_in_place else result
        ).bytes
    for each in reversed(body.values()):
        share = min(shares[each.name], 1)
        if each.operation == "parameter":
            moved += share * each.bytes
        for i, name in enumerate(each.operands):
            if each.operation in _PICKS and i == 0:
                shares[name] += share * each.bytes / body[name].bytes
            elif not (each.operation in _UPDATES and i == 0):
                shares[name] += math.ceil(share) if each.operation in _READS_ALL else share
    return moved
