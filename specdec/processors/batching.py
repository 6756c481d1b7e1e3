"""From each request's list of processors to one pytree for a batch whose rows differ."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specdec.contracts import Model, Processor, Processors
from specdec.contracts.processor import Stage
from specdec.errors import SpecdecError
from specdec.processors.constraints import Grammar
from specdec.processors.matching import Compiled
from specdec.processors.penalties import LogitBias, MinTokens, Penalties
from specdec.processors.reasoning import ThinkingBudget, fitted
from specdec.text.syntax import Syntax

Prepared = tuple[Processor | Compiled, ...]
"""One request's processors, checked and ready to run. A constraint is left to `masks`."""

# The order is fixed, so that it cannot depend on the other rows. Bans come last, so that they hold.
_RANKS: dict[type, int] = {LogitBias: 0, Penalties: 1, MinTokens: 3, ThinkingBudget: 4}
_OWN_RANK = 2


def prepare(target: Model, processors: Any, eos_ids: Sequence[int]) -> Prepared:
    """Checks one request's processors, and builds their tables. Any thread may call it."""
    processors = () if processors is None else processors
    if not isinstance(processors, list | tuple):
        raise SpecdecError(
            "processors must be a list, such as [specdec.processors.MinTokens(8)], not "
            f"{type(processors).__name__}."
        )
    for each in processors:
        if not isinstance(each, Processor | Grammar):
            found = f"the class {each.__name__}" if isinstance(each, type) else type(each).__name__
            raise SpecdecError(
                f"A processor is one of specdec.processors or a specdec.Processor, not {found}."
            )
        if isinstance(each, Processor) and jax.tree_util.all_leaves([each]):
            raise SpecdecError(
                f"{type(each).__name__} is no pytree. Decorate it with @specdec.pytree."
            )
    if sum(isinstance(each, Grammar) for each in processors) > 1:
        raise SpecdecError("A request takes at most one of JsonSchema, Regex, Choice and Grammar.")
    return tuple(_prepared(each, target, eos_ids) for each in processors)


def _prepared(each: Processor | Grammar, target: Model, eos_ids: Sequence[int]) -> Any:
    if isinstance(each, Grammar):
        return Compiled(each.lark, type(each).__name__, target, eos_ids)
    processor = _with_arrays(each.prepare(target, eos_ids))
    if type(processor) not in _RANKS:
        _check_contract(processor, target.vocab_size)
    return processor


def constraint_of(prepared: Prepared) -> Compiled | None:
    return next((each for each in prepared if isinstance(each, Compiled)), None)


def prepare_each(
    target: Model,
    processors: Any,
    eos_ids: Sequence[int],
    count: int,
    syntaxes: Sequence[Syntax | None] = (),
) -> list[Prepared]:
    """Takes one list of processors for all `count` prompts, or a list for each."""
    is_listed = isinstance(processors, list | tuple) and len(processors) > 0
    if not (is_listed and all(p is None or isinstance(p, list | tuple) for p in processors)):
        processors = [processors] * count
    if len(processors) != count:
        raise SpecdecError(
            f"There are {len(processors)} lists of processors for {count} prompts. Pass one list, "
            "or one a prompt."
        )
    shared: dict[Any, Prepared] = {}

    def once(own: Any, syntax: Syntax | None) -> Prepared:
        key = id(own), syntax and (syntax.calls, syntax.thinking, syntax.begun)
        if key not in shared:
            own = [fitted(x, syntax) for x in own] if isinstance(own, list | tuple) else own
            shared[key] = prepare(target, own, eos_ids)
        return shared[key]

    return list(map(once, processors, syntaxes or [None] * count))


def _with_arrays(processor: Processor) -> Processor:
    def as_array(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            return leaf
        array = np.asarray(leaf)
        if array.dtype.kind in "OSU":
            raise SpecdecError(
                f"{type(processor).__name__} has a field that is no number or array: {leaf!r:.40}. "
                "Mark it with specdec.static()."
            )
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    return jax.tree.map(as_array, processor)


def _check_contract(processor: Processor, vocab_size: int) -> None:
    """Traces a user's class, so that its mistakes fail its own request and not a whole batch."""

    def step(processor: Processor) -> tuple[Any, Any, Any]:
        state = jax.tree.map(jnp.asarray, processor.init(jnp.zeros(8, jnp.int32), vocab_size))
        logits = processor.apply(state, jnp.zeros(vocab_size, jnp.float32))
        token = jnp.asarray(processor.forced(state), jnp.int32).reshape(())
        return state, jax.tree.map(jnp.asarray, processor.advance(state, token)), logits

    name = type(processor).__name__
    before, after, logits = jax.eval_shape(step, processor)
    if getattr(logits, "shape", None) != (vocab_size,):
        raise SpecdecError(f"{name}.apply must return one row of logits, of shape ({vocab_size},).")
    if _signature(before) != _signature(after):
        raise SpecdecError(
            f"{name}.advance must keep the structure, shapes and dtypes of the state from init, "
            f"but turns {before} into {after}."
        )
    jax.eval_shape(type(processor).fold, processor, before, np.zeros(2, np.int32))


def _signature(tree: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


class _Kind(NamedTuple):
    """Processors of one kind share a stage."""

    rank: int
    position: int
    """Its place among the request's processors of that rank."""
    signature: tuple[Any, ...]


def _by_kind(prepared: Prepared) -> dict[_Kind, Processor]:
    found: dict[_Kind, Processor] = {}
    for each in (x for x in prepared if isinstance(x, Processor)):
        rank = _RANKS.get(type(each), _OWN_RANK)
        position = sum(kind.rank == rank for kind in found)
        found[_Kind(rank, position, _signature(each) if rank == _OWN_RANK else ())] = each
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The stages of a batch. Batches with the same stages share a compiled program."""

    placeholders: Mapping[_Kind, Processor] = dataclasses.field(default_factory=dict)
    """For each stage, what the rows hold that do not use it. It also sets the stage's shapes."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._shapes == other._shapes

    def __hash__(self) -> int:
        return hash(self._shapes)

    @property
    def _shapes(self) -> tuple[Any, ...]:
        return tuple((kind, _signature(each)) for kind, each in self.placeholders.items())

    @classmethod
    def of(cls, requests: Iterable[Prepared]) -> "Layout":
        """The smallest layout for these requests."""
        return cls().widened(*requests)

    @classmethod
    def standard(cls, target: Model) -> "Layout":
        """A stage for each built-in kind, so that new settings compile nothing."""
        blanks = [LogitBias({}), Penalties(), MinTokens(0), ThinkingBudget.blank()]
        return cls.of([prepare(target, blanks, ())])

    def widened(self, *requests: Prepared) -> "Layout":
        """A layout that also holds the processors of these requests."""
        placeholders = dict(self.placeholders)
        for kind, each in (pair for prepared in requests for pair in _by_kind(prepared).items()):
            placeholders.setdefault(kind, each)
        return Layout(dict(sorted(placeholders.items(), key=lambda item: item[0][:2])))

    def rows(self, requests: Sequence[Prepared]) -> Processors:
        """The processors of a batch, with a row for each request. `()` changes no logit."""
        rows, stages = [_by_kind(prepared) for prepared in requests], []
        for kind, placeholder in self.placeholders.items():
            members = [row.get(kind, placeholder) for row in rows]
            active: Any = np.array([kind in row for row in rows])
            stages.append(Stage(jax.tree.map(_stacked, *members), active))
        return Processors(tuple(stages))


def _stacked(*rows: Any) -> Any:
    is_traced = any(isinstance(row, jax.core.Tracer) for row in rows)
    return jnp.stack(rows) if is_traced else np.stack(rows)
