"""The `Processor` contract: logits processors that keep a state, such as a grammar's."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts.history import History
from specdec.contracts.model import Model
from specdec.ops.platforms import static_scan
from specdec.ops.rows import select
from specdec.pytrees import pytree

LOWEST = float(jnp.finfo(jnp.float32).min)
"""The logit of a banned token, once logits have been made finite."""


class Processor(abc.ABC):
    """Changes the logits of one request, given its answer so far. Only `apply` is required.

    A subclass is a `@pytree` class. Unlike the other contracts, it is written for one row, with no
    batch axis: the loop maps it over the rows, whose fields may differ. `prepare` runs on the host.
    The other methods are traced, and must be pure.

    The loop keeps the state after the committed tokens, and advances a copy along the path to each
    node of a draft tree. So rejected tokens leave no trace, and no method has to undo anything.
    The target and the drafters apply the same processors, before everything in `Sampling`.
    """

    def prepare(self, target: Model, eos_ids: Sequence[int]) -> "Processor":
        """Checks the settings against the model, and builds any tables, before anything compiles.

        Args:
            target: The model whose logits will be processed. `target.info` has its tokenizer.
            eos_ids: The ids that end this request's answer.

        Returns:
            The processor to run. By default, this one.

        Raises:
            SpecdecError: With a message that names the mismatch.
        """
        return self

    def init(self, prompt: Int[Array, " C"], vocab_size: int) -> Any:
        """Builds the state before the answer's first token.

        Args:
            prompt: The prompt's ids, padded on the right with -1 to the capacity of the text.
            vocab_size: The number of logits, `V`.

        Returns:
            Any pytree of arrays, by default None. `advance` must keep its shapes and dtypes.
        """
        return None

    @abc.abstractmethod
    def apply(self, state: Any, logits: Float[Array, " V"]) -> Float[Array, " V"]:
        """Processes the logits of the next token.

        Args:
            state: The state after the tokens before it.
            logits: `[V]` float32, from the target or from a drafter. Some may be `-inf`.

        Returns:
            `[V]` logits, with `-inf` for a banned token. At least one token must stay possible.
        """

    def advance(self, state: Any, token: Int[Array, ""]) -> Any:
        """Moves the state past one token. By default, it is unchanged.

        Args:
            state: The state before the token.
            token: Any id in the vocabulary. A draft token may be one that `apply` has banned. It
                will be rejected, so the state after it may be anything of the right shape.
        """
        return state

    def fold(self, state: Any, tokens: Int[Array, " T"]) -> Any:
        """`advance` over `tokens` in order, skipping each -1. Override it only to be faster."""

        def step(state: Any, token: Array) -> tuple[Any, None]:
            after = self.advance(state, jnp.maximum(token, 0))
            return jax.tree.map(functools.partial(jnp.where, token >= 0), after, state), None

        return static_scan(step, state, tokens)[0]

    def forced(self, state: Any) -> Int[Array, ""]:
        """The next token if it is all but certain, else -1. It is drafted, and then verified."""
        return jnp.int32(-1)

    def forced_run(self, state: Any, length: int) -> Int[Array, " length"]:
        """`forced` and `advance` in turn, and then -1. Override it only to be faster."""

        def step(carry: tuple[Any, Array], _: Array) -> tuple[tuple[Any, Array], Array]:
            state, going = carry
            token = jnp.where(going, self.forced(state), -1).astype(jnp.int32)
            return (self.advance(state, jnp.maximum(token, 0)), token >= 0), token

        return static_scan(step, (state, jnp.bool(True)), jnp.arange(length))[1]


@pytree
class Stage:
    """One kind of processor in a batch. Every leaf has a batch axis."""

    processor: Processor
    active: Bool[Array, " B"]
    """The rows that use it. The others hold a placeholder."""
    state: Any = None

    def after(self, tokens: Int[Array, "B T"]) -> "Stage":
        if not tokens.shape[1] or not jax.tree.leaves(self.state):
            return self
        tokens = jnp.where(self.active[:, None], tokens, -1)
        state = jax.vmap(type(self.processor).fold)(self.processor, self.state, tokens)
        return dataclasses.replace(self, state=state)

    def apply(self, logits: Float[Array, "B V"], path: Int[Array, "B T"]) -> Float[Array, "B V"]:
        def apply(logits: Array) -> Array:
            state = self.after(path).state
            processed = jax.vmap(type(self.processor).apply)(self.processor, state, logits)
            return select(self.active, processed.astype(logits.dtype), logits)

        return lax.cond(self.active.any(), apply, lambda same: same, logits)


@pytree
class Processors:
    """The logits processors of a batch, each with its state after the history's last token.

    It is false if there are none, and its methods then add nothing to the compiled program.
    """

    stages: tuple[Stage, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.stages)

    def start(self, prompts: History, vocab_size: int) -> "Processors":
        """With the states before the answers."""

        def init(processor: Processor, prompt: Array) -> Any:
            # A Python number would be weakly typed, and would change its type in the first round.
            state = processor.init(prompt, vocab_size)
            return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)

        if not self:
            return self
        text = prompts.window(jnp.zeros_like(prompts.length), prompts.tokens.shape[1])
        started = (
            dataclasses.replace(stage, state=jax.vmap(init)(stage.processor, text))
            for stage in self.stages
        )
        return Processors(tuple(started))

    def after(
        self, tokens: Int[Array, "B T"], count: Int[Array, " B"] | None = None
    ) -> "Processors":
        """With the states after these further tokens, or the first `count`. Each -1 is skipped."""
        if self and count is not None:
            tokens = jnp.where(jnp.arange(tokens.shape[1]) < count[:, None], tokens, -1)
        return Processors(tuple(stage.after(tokens) for stage in self.stages))

    def only(self, rows: Bool[Array, " B"]) -> "Processors":
        """Switched off outside these rows, so that rows that have ended cost nothing."""
        return Processors(
            tuple(dataclasses.replace(stage, active=stage.active & rows) for stage in self.stages)
        )

    def apply(self, logits: Float[Array, "B V"], path: Int[Array, "B T"]) -> Float[Array, "B V"]:
        """Processes the logits that follow the draft tokens in `path`, where -1 is padding."""

        def apply(logits: Array) -> Array:
            for stage in self.stages:
                logits = stage.apply(logits, path)
            return logits

        if len(self.stages) < 2:
            return apply(logits)
        return lax.cond(self._is_active, apply, lambda same: same, logits)

    def apply_to_nodes(
        self,
        logits: Float[Array, "B W K"],
        paths: Int[Array, "B W T"],
        vocab_size: int,
        token_ids: Int[Array, "#B K"] | None = None,
    ) -> Float[Array, "B W K"]:
        """`apply` for `W` nodes of a draft tree, with `LOWEST` in place of `-inf`.

        Logits over a shortlist or a reduced vocabulary come with their `token_ids`.
        """

        if self and token_ids is None and logits.shape[2] != vocab_size:
            token_ids = jnp.arange(logits.shape[2])[None]

        def at_node(logits: Array, path: Array) -> Array:
            if token_ids is None:
                return self.apply(logits, path)
            ids = jnp.broadcast_to(token_ids, logits.shape)
            blank = jnp.full(vocab_size, -jnp.inf, jnp.float32)
            spread = jax.vmap(lambda ids, values: blank.at[ids].max(values))(ids, logits)
            return jnp.take_along_axis(self.apply(spread, path), ids, 1, mode="clip")

        def apply(logits: Array) -> Array:
            processed = jax.vmap(at_node, 1, 1)(logits.astype(jnp.float32), paths)
            processed = jnp.fmax(processed.astype(logits.dtype), jnp.finfo(logits.dtype).min)
            return select(self._rows, processed, logits)

        return lax.cond(self._is_active, apply, lambda same: same, logits) if self else logits

    @property
    def can_force(self) -> bool:
        """Whether `forced` can ever give a token. It is static."""
        return bool(self._forcing)

    def forced(self, length: int) -> Int[Array, "B length"]:
        """The run of tokens that each row's last forcing processor expects, and then -1."""

        def run(processor: Processor, state: Any, active: Array) -> Array:
            return jnp.where(active, processor.forced_run(state, length), -1)

        def longest() -> Array:
            runs = (jax.vmap(run)(s.processor, s.state, s.active) for s in self._forcing)
            return functools.reduce(lambda old, new: select(new[:, 0] >= 0, new, old), runs)

        # A constraint asks the host, which rounds without one must not wait for.
        is_active = jnp.stack([stage.active for stage in self._forcing]).any()
        return lax.cond(is_active, longest, lambda: jnp.full((len(self._rows), length), -1))

    @property
    def _forcing(self) -> list[Stage]:
        def forces(kind: type[Processor]) -> bool:
            return (kind.forced, kind.forced_run) != (Processor.forced, Processor.forced_run)

        return [stage for stage in self.stages if forces(type(stage.processor))]

    @property
    def _rows(self) -> Bool[Array, " B"]:
        return functools.reduce(jnp.logical_or, (stage.active for stage in self.stages))

    @property
    def _is_active(self) -> Array:
        return self._rows.any()
