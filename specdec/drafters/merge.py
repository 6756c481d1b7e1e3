"""Several drafters as one."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import ROOT, Context, Drafter, Model, Proposal, Review, State
from specdec.contracts.trees import fold_paths, with_root
from specdec.decoding.decode import check_plugin
from specdec.decoding.rounds import admit
from specdec.drafters.adaptive.costs import MAX_TOKEN_COST, Costs, Throughput
from specdec.drafters.common.acceptance import AcceptanceEstimate, conditional_acceptance
from specdec.drafters.common.model_based import ModelBased
from specdec.drafters.common.tree_growth import best_nodes
from specdec.drafters.lookup import Lookup
from specdec.drafters.memory.drafter import Repeats
from specdec.errors import SpecdecError, set_integer, set_number
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static

_MAX_PROB = 0.98
_COPY_WEIGHT = 0.1
"""A draft model has read the text too. Where it has predicted a position, a copy that it did not
expect is right about a tenth as often as lookup estimates (SmolLM2 on Spec-Bench)."""
_SCORE_ONLY_PROB = 1e-30
"""Ranks score-only nodes below every candidate, but above the 0 of an empty slot."""


@pytree
class _Merging:
    states: tuple[State, ...]
    estimates: tuple[AcceptanceEstimate, ...]
    throughput: Throughput
    slots: Int[Array, "B M"]
    """For each of the members' `M` nodes, in the members' order, its merged slot or -1."""


@pytree
class Merge(Drafter):
    """Merges proposals into one draft tree, and keeps the nodes likeliest to be accepted.

    Equal paths become one, with a higher acceptance probability. Each member's estimates are
    corrected by its recent acceptance in that row. Rejection sampling treats all merged draft
    tokens as one-hot.

    Attributes:
        drafters: The members.
        nodes: The most draft tokens a round. By default, all that the members propose.
        costs: If given, a round verifies only as many draft tokens as are worth their time.
        pass_tokens: If given, a batch gets fewer slots a row where its pass would have more tokens.
    """

    drafters: Sequence[Drafter]
    nodes: int | None = static(default=None)
    costs: Costs | None = None
    pass_tokens: int | None = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.drafters, Sequence) or not self.drafters:
            raise SpecdecError(f"{type(self).__name__} takes a list of one or more drafters.")
        object.__setattr__(self, "drafters", tuple(self.drafters))
        for member in self.drafters:
            check_plugin("Each member", member, Drafter, "specdec.drafters.Lookup()")
            if member.slots == 0:
                raise SpecdecError(f"{type(member).__name__} proposes nothing here. Leave it out.")
        if self.nodes is not None:
            set_integer(self, "nodes", 1)
        if self.pass_tokens is not None:
            set_integer(self, "pass_tokens", 1)
        if self.costs is not None:
            check_plugin("costs", self.costs, Costs, "specdec.drafters.Costs.measure(target)")

    @property
    def slots(self) -> int:
        return min(self.nodes or self._bounds[-1], self._bounds[-1])

    @property
    def depth(self) -> int:
        return min(self.slots, max(member.depth for member in self.drafters))

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(sorted({tap for member in self.drafters for tap in member.taps}))

    def slots_for(self, rows: int) -> int:
        most = self.slots if self.pass_tokens is None else self.pass_tokens // rows - 1
        return max(min(most, self.slots), 0)

    def check(self, target: Model) -> None:
        for member in self.drafters:
            member.check(target)

    def init(self, context: Context) -> _Merging:
        batch = context.room.shape[0]
        states = tuple(
            member.init(dataclasses.replace(own, taps=self._taps_of(member, context.taps)))
            for member, own in self._members(context)
        )
        estimates = tuple(AcceptanceEstimate.start(batch, member.slots) for member in self.drafters)
        slots = jnp.full((batch, self._bounds[-1]), -1)
        return _Merging(states, estimates, Throughput.start(batch), slots)

    def reuse_prefix(
        self, state: _Merging, earlier: State, context: Context, length: Array
    ) -> State:
        members = zip(self._members(context), state.states, earlier.states, strict=True)
        states = tuple(x.reuse_prefix(own, old, seen, length) for (x, seen), own, old in members)
        return dataclasses.replace(state, states=states)

    def kept(self, state: _Merging) -> State:
        states = tuple(x.kept(own) for x, own in zip(self.drafters, state.states, strict=True))
        return dataclasses.replace(state, states=states)

    def read_prompt(self, state: _Merging, context: Context, stop: Array) -> _Merging:
        members = zip(self._members(context), state.states, strict=True)
        states = tuple(member.read_prompt(own, seen, stop) for (member, seen), own in members)
        return dataclasses.replace(state, states=states)

    def propose(self, state: _Merging, context: Context) -> tuple[Proposal, _Merging]:
        states, estimates, parts = [], [], []
        expected = jnp.zeros(context.room.shape, jnp.float32)
        room = context.room * self._can_pay(context)
        for index, (member, seen) in enumerate(self._members(context)):
            asked = dataclasses.replace(seen, room=room * self._wants_more(expected))
            proposal, own = member.propose(state.states[index], asked)
            proposal, shape = admit(member, proposal, asked)
            estimate = state.estimates[index]
            steps = _corrected(conditional_acceptance(proposal), estimate.factor)
            chances = fold_paths(jnp.multiply, steps, proposal.parents)
            expected += chances.sum(1)
            # The members' slots are laid end to end, so parents move by the member's offset.
            parents = jnp.where(
                proposal.parents == ROOT, ROOT, proposal.parents + self._bounds[index]
            )
            odds = _odds(steps, proposal.parents)
            parts.append((proposal.tokens, parents, shape.depths[:, 1:], proposal.live, odds))
            states.append(own)
            estimates.append(estimate.expect(proposal))
        columns = zip(*parts, strict=True)
        tokens, parents, depths, live, odds = (jnp.concatenate(column, 1) for column in columns)

        if len(self.drafters) == 1:  # It compiles faster with nothing to unite.
            twin = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
            probs = live * jnp.maximum(chances, _SCORE_ONLY_PROB)
        else:
            twin, parents, probs = _united(tokens, parents, depths, live, odds, *self._copy_slots())
        # The last token that a row has room for will be the bonus token. Score-only nodes, whose
        # odds are 0, are useful at any depth, but not below a node that was cut.
        fits = (depths < context.room[:, None]) | (odds == 0)
        probs = jnp.where(fold_paths(jnp.logical_and, fits, parents), probs, 0)
        proposal, order = best_nodes(tokens, parents, probs, self.slots)
        proposal = dataclasses.replace(
            proposal,
            count=self._worthwhile(proposal, state.throughput, context),
            score_only=pick(probs, order) <= _SCORE_ONLY_PROB,
        )
        # A member's node went to the slot that its twin was sorted into, if that slot was kept.
        both_live = live[:, :, None] & proposal.live[:, None, :]
        kept = both_live & (twin[:, :, None] == order[:, None, :])
        slots = jnp.where(kept.any(-1), kept.argmax(-1), -1)
        return proposal, _Merging(tuple(states), tuple(estimates), state.throughput, slots)

    def observe(self, state: _Merging, context: Context, review: Review) -> _Merging:
        # Member's slot -> merged slot -> scored slot, as this may itself be inside a combinator.
        # The entry in front keeps -1 as -1.
        slots = pick(with_root(review.slots, -1), state.slots + 1)
        states = []
        for index, (member, its_context) in enumerate(self._members(context)):
            own = slots[:, self._bounds[index] : self._bounds[index + 1]]
            seen = dataclasses.replace(review, slots=own, taps=self._taps_of(member, review.taps))
            states.append(member.observe(state.states[index], its_context, seen))
        estimates = tuple(estimate.observe(context, review) for estimate in state.estimates)
        throughput = state.throughput
        if self.costs is not None:
            cost = self.costs.of_pass(review.proposal.count, context.rows)
            throughput = throughput.after(review.accepted + 1, cost)
        return _Merging(tuple(states), estimates, throughput, state.slots)

    def init_shared(self, target: Model) -> State:
        shared = tuple(member.init_shared(target) for member in self.drafters)
        return shared if any(own is not None for own in shared) else None

    def separates_scopes(self, shared: State) -> bool:
        return shared is None or all(
            member.separates_scopes(own) for member, own in zip(self.drafters, shared, strict=True)
        )

    def learn(self, shared: State, context: Context, review: Review) -> State:
        return tuple(
            x.learn(own, seen, dataclasses.replace(review, taps=self._taps_of(x, review.taps)))
            for (x, seen), own in zip(self._members(context), shared, strict=True)
        )

    def report(self, state: _Merging) -> dict[str, Array]:
        pairs = zip(self.drafters, state.states, strict=True)
        return {name: value for member, own in pairs for name, value in member.report(own).items()}

    @property
    def _bounds(self) -> list[int]:
        """Member `i` owns the slots from `_bounds[i]` to `_bounds[i + 1]` before merging."""
        return [0, *itertools.accumulate(member.slots for member in self.drafters)]

    def _members(self, context: Context) -> list[tuple[Drafter, Context]]:
        """Each member, and the context with its own part of the shared state."""
        parts = zip(self.drafters, context.shared or [None] * len(self.drafters), strict=True)
        return [(member, dataclasses.replace(context, shared=own)) for member, own in parts]

    def _taps_of(self, member: Drafter, taps: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(taps[self.taps.index(tap)] for tap in member.taps)

    def _copy_slots(self) -> list[np.ndarray]:
        """Which slots are copies, and which a draft model's. It matters only when they cost."""
        sizes, weighs = np.diff(self._bounds), self.costs is not None
        return [
            np.repeat([weighs and isinstance(member, kind) for member in self.drafters], sizes)
            for kind in (Lookup | Repeats, ModelBased)
        ]

    def _wants_more(self, expected: Float[Array, " B"]) -> Bool[Array, " B"]:
        return jnp.ones(expected.shape, bool)

    def _can_pay(self, context: Context) -> Array | bool:
        """In a batch that keeps the arithmetic busy, even a right draft token saves no time."""
        if self.costs is None:
            return True
        narrow, wide = self.costs.of_pass(jnp.arange(2), context.rows)
        return wide - narrow < MAX_TOKEN_COST

    def _worthwhile(
        self, proposal: Proposal, throughput: Throughput, context: Context
    ) -> Int[Array, " B"]:
        """The count whose expected tokens most exceed what its time would yield otherwise."""
        if self.costs is None or proposal.chances is None:
            return proposal.count
        # Nodes are sorted, so every prefix is a tree, and its probabilities add up to its expected
        # number of accepted tokens.
        gains = with_root(jnp.cumsum(proposal.chances, 1), 0)
        losses = throughput.rate[:, None] * self.costs.of_pass(
            jnp.arange(self.slots + 1), context.rows
        )
        return jnp.minimum((gains - losses).argmax(1), proposal.count)


@pytree
class Fallback(Merge):
    """Asks the next drafter only where those before it expect at most `enough` accepted tokens.

    With the default of 0, that is where they propose nothing. A draft model that no row asks does
    not run. What is proposed is merged as in `Merge`.
    """

    enough: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        set_number(self, "enough", 0)

    def _wants_more(self, expected: Float[Array, " B"]) -> Bool[Array, " B"]:
        return expected <= self.enough


def _corrected(steps: Float[Array, "B N"], factor: Float[Array, " B"]) -> Float[Array, "B N"]:
    """Scales probabilities by `factor`. Above 1 it scales their odds, so that they stay below 1."""
    factor = factor[:, None]
    return factor * steps / (1 + jnp.maximum(factor - 1, 0) * steps)


def _odds(steps: Float[Array, "B N"], parents: Int[Array, "B N"]) -> Float[Array, "B N"]:
    """Each node's probability, over the probability that neither it nor a sibling is accepted."""
    siblings = parents[:, :, None] == parents[:, None, :]
    return steps / (1 - jnp.minimum((siblings * steps[:, None, :]).sum(-1), _MAX_PROB))


def _united(
    tokens: Array,
    parents: Array,
    depths: Array,
    live: Array,
    odds: Array,
    copied: np.ndarray,
    modelled: np.ndarray,
) -> tuple[Int[Array, "B M"], Int[Array, "B M"], Float[Array, "B M"]]:
    """Folds equal paths into their first node. Returns that twin, parents and probabilities."""
    # A path's hash is the sum over its (token, depth) pairs. A collision only loses a draft token.
    mixed = (jnp.uint32(tokens) * 1024 + jnp.uint32(depths)) * jnp.uint32(0x9E3779B1)
    hashes = fold_paths(jnp.add, (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B), parents)
    same = (hashes[:, :, None] == hashes[:, None, :]) & live[:, None, :]
    twin = same.argmax(-1)
    first = live & (twin == jnp.arange(twin.shape[1]))
    parents = pick(with_root(twin, ROOT), parents + 1)
    if copied.any() and modelled.any():
        rivals = (parents[:, :, None] == parents[:, None, :]) & (modelled & (odds > 0))[:, None, :]
        odds = jnp.where(copied & rivals.any(-1), _COPY_WEIGHT * odds, odds)
    parents = jnp.where(first, parents, ROOT)
    # Members count as independent evidence, so their `1 + odds` multiply. Siblings exclude each
    # other, so their probabilities are normalized together.
    weights = first * jnp.expm1((same * jnp.log1p(odds)[:, None, :]).sum(-1))
    siblings = parents[:, :, None] == parents[:, None, :]
    steps = jnp.minimum(weights / (1 + (siblings * weights[:, None, :]).sum(-1)), _MAX_PROB)
    probs = fold_paths(jnp.multiply, steps, parents)
    return twin, parents, first * jnp.maximum(probs, _SCORE_ONLY_PROB)
