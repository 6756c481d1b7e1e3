"""The set-ups that the tuner may choose from, and a genetic search over them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from specdec.analysis.tuner.simulation import Candidate
from specdec.analysis.tuner.traces import LONGEST_DRAFT
from specdec.errors import SpecdecError, check_integer, check_number, check_type

_UNUSED = "unused"
_POPULATION = 40


@dataclasses.dataclass(frozen=True)
class Space:
    """Any of `drafts` may be chained, in their order, and each may have any of `quantize`.

    A head among them is tried alone, as a chain of each of `lengths`.
    """

    drafts: tuple[str, ...]
    quantize: tuple[str, ...] = ("int8", "int4")
    lengths: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15)
    nodes: tuple[int, ...] = (3, 5, 7, 9, 11, 15)
    confidences: tuple[float, ...] = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            check_type(name, values, list | tuple | range, "a list")
        if not (self.quantize and self.lengths):
            raise SpecdecError("The search needs at least one quantization and one length.")
        for size in (*self.lengths, *self.nodes):
            check_integer("Each of lengths and nodes", size, 1, LONGEST_DRAFT)
        for confidence in self.confidences:
            check_number("A confidence", confidence, 0, 1)

    @property
    def genes(self) -> dict[str, tuple[Any, ...]]:
        """Each gene's values. Sizes and thresholds are in order, so that neighbours are alike."""
        genes: dict[str, tuple[Any, ...]] = {
            "shape": ("chain", "over lookup", "tree") if self.nodes else ("chain", "over lookup"),
            "nodes": self.nodes or (0,),
            "confidence": (0, *self.confidences),
            "length 0": self.lengths,
        }
        for level in range(len(self.drafts)):
            genes[f"form {level}"] = (_UNUSED, *self.quantize)
            genes[f"length {level}"] = self.lengths
        return genes

    def candidate(self, genome: Mapping[str, Any]) -> Candidate:
        forms = [(name, genome[f"form {level}"]) for level, name in enumerate(self.drafts)]
        drafts = tuple(draft for draft in forms if draft[1] != _UNUSED)
        lengths = tuple(genome[f"length {level}"] for level in range(max(len(drafts), 1)))
        shape, confidence = genome["shape"], genome["confidence"] or None
        if not drafts:
            return Candidate(lengths=lengths if shape == "over lookup" else ())
        if shape == "tree":
            depth = min(lengths[0], genome["nodes"])
            return Candidate(drafts[-1:], (depth,), genome["nodes"], confidence)
        return Candidate(drafts, lengths, None, confidence, shape == "over lookup")

    def __iter__(self) -> Iterator[Candidate]:
        """Every distinct set-up."""
        genes = self.genes
        genomes = (dict(zip(genes, row, strict=True)) for row in itertools.product(*genes.values()))
        return iter(dict.fromkeys(map(self.candidate, genomes)))


def evolve(
    space: Space, score: Callable[[Candidate], float], evaluations: int, seed: int = 0
) -> dict[Candidate, float]:
    """Looks for the highest score. Returns the up to `evaluations` set-ups that it scored."""
    from pymoo.core.duplicate import NoDuplicateElimination
    from pymoo.core.mixed import MixedVariableGA, MixedVariableMating
    from pymoo.core.problem import ElementwiseProblem
    from pymoo.core.variable import Choice, Integer

    check_integer("evaluations", evaluations, 1)
    genes, scores = space.genes, dict[Candidate, float]()
    variables = {
        name: Choice(options=list(range(len(values))))
        if isinstance(values[0], str) or len(values) == 1
        else Integer(bounds=(0, len(values) - 1))
        for name, values in genes.items()
    }

    class Problem(ElementwiseProblem):
        def _evaluate(self, indices: dict, out: dict, *_: Any, **__: Any) -> None:
            candidate = space.candidate({name: genes[name][int(i)] for name, i in indices.items()})
            # Many genomes spell one set-up. Only the first may breed, or they would crowd out all.
            out["F"] = 0.0
            if candidate not in scores and len(scores) < evaluations:
                scores[candidate] = score(candidate)
                out["F"] = -scores[candidate]

    mating = MixedVariableMating(eliminate_duplicates=NoDuplicateElimination())
    search = MixedVariableGA(pop_size=_POPULATION, mating=mating, eliminate_duplicates=False)
    generations = 10 * (evaluations // _POPULATION + 1)
    search.setup(Problem(vars=variables), termination=("n_gen", generations), seed=seed % 2**32)
    while search.has_next() and len(scores) < evaluations:
        search.next()
    return scores
