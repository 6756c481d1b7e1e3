"""Reads a compiled decode for what would make it slow on an accelerator."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterator

Shape = tuple[int, ...]

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
_HOST_OPERATIONS = ("infeed", "outfeed", "send", "recv")
_COMPUTATION = re.compile(r"(ENTRY )?%([\w.\-]+) .*\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%[\w.\-]+ = (.*?) ([a-z][a-z\-]*)\((.*)")


@dataclasses.dataclass(frozen=True)
class Instruction:
    operation: str
    result: str
    details: str

    @property
    def shapes(self) -> list[Shape]:
        found = re.findall(r"\w\[([\d,]*)\]", self.result)
        return [tuple(map(int, filter(None, sizes.split(",")))) for sizes in found]

    def makes(self, shapes: Collection[Shape]) -> bool:
        """Whether a result has one of the shapes, its axes in any order."""
        return not {_unordered(shape) for shape in shapes}.isdisjoint(map(_unordered, self.shapes))


def instructions(hlo: str, *, in_loop: bool = True) -> list[Instruction]:
    """Those of a round, which is the largest outermost loop's body; or else the whole program's.

    `hlo` is the text of a compiled program. An inner loop's instructions are listed once.
    """
    computations: dict[str, list[Instruction]] = collections.defaultdict(list)
    name = entry = ""
    for line in hlo.splitlines():
        if start := _COMPUTATION.fullmatch(line):
            name = start[2]
            entry = name if start[1] else entry
        elif found := _INSTRUCTION.match(line):
            computations[name].append(Instruction(found[2], found[1], found[3]))

    def within(instruction: Instruction) -> Iterator[Instruction]:
        yield instruction
        for callee in dict.fromkeys(re.findall(r"%([\w.\-]+)", instruction.details)):
            for inner in computations.get(callee, ()):
                yield from within(inner)

    if not in_loop:
        return [inner for outer in computations[entry] for inner in within(outer)]
    return max((list(within(x)) for x in computations[entry] if x.operation == "while"), key=len)


def collectives(program: Collection[Instruction]) -> dict[str, int]:
    """How many there are of each kind. Scalar ones, which keep data shards in step, count apart."""
    kinds = (
        kind if any(each.shapes) else f"scalar {kind}"
        for each in program
        if (kind := _collective(each))
    )
    return dict(collections.Counter(kinds))


def faults(
    program: Collection[Instruction], caches: Collection[Shape], weights: Collection[Shape]
) -> list[str]:
    """Copies of a cache, collectives that move weights or caches, and calls to the host.

    Args:
        caches: The shapes of the caches on one device.
        weights: The shapes of the weight matrices, both whole and on one device.
    """
    found = []
    for each in program:
        if each.operation in ("copy", "transpose", "convert") and each.makes(caches):
            found.append(f"copies a cache: {each.operation} to {each.result:.80}")
        if _collective(each) and each.makes([*weights, *caches]):
            found.append(f"gathers weights or a cache: {each.operation} to {each.result:.80}")
        is_callback = re.search(r'custom_call_target="[^"]*callback', each.details)
        if each.operation in _HOST_OPERATIONS or is_callback:
            found.append(f"calls the host: {each.operation}")
    return [f"{count} x {fault}" for fault, count in collections.Counter(found).items()]


def _collective(instruction: Instruction) -> str | None:
    operation = instruction.operation.removesuffix("-start")
    return operation if operation in _COLLECTIVES else None


def _unordered(shape: Shape) -> Shape:
    return tuple(sorted(size for size in shape if size > 1))
