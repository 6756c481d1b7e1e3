"""The `Drafter` contract: proposing draft tokens, and learning what became of them."""

import abc
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float, Int

from specdec.contracts.distributions import Distributions
from specdec.contracts.history import History
from specdec.contracts.model import Cache, Model, for_texts
from specdec.contracts.noise import Noise
from specdec.contracts.processor import Processors
from specdec.contracts.sampling import Sampling
from specdec.contracts.taps import Taps
from specdec.contracts.trees import Proposal
from specdec.pytrees import pytree, static

State = Any
"""A drafter's state: any pytree of arrays, or None."""


@pytree
class Context:
    """Everything that a drafter may read. The loop builds it anew for each call."""

    history: History
    """The prompt and the output so far. Its last token is the root of the draft tree."""
    room: Int[Array, " B"]
    """How many more tokens each row may get, the bonus token included, so draft tokens deeper than
    `room - 1` gain nothing. It is 0 for a row that has finished, or that a combinator skips in this
    round. Such a row's proposal is ignored, and its state should stay as it is."""
    settled: Int[Array, " B"]
    """How many tokens of the history are final. That is all of them, unless the target is itself a
    draft model, whose latest tokens may still be rejected."""
    sampling: Sampling
    """The settings to draft with, by row: the user's, unless the verifier changes them."""
    noise: Noise
    """The randomness of this round. If `noise.shared`, the target samples with the same noise."""
    target: Model
    """The model that will verify the proposal."""
    cache: Cache
    """The target's KV cache. For the outermost target, it holds the history without the root."""
    taps: tuple[Float[Array, "B T H"], ...] = ()
    """In `init` only, one array for each entry of `Drafter.taps`: the target's hidden states by
    position, so `T` is the capacity of the history. They cover the prompt but for its last token.
    """
    horizon: int = static(default=0)
    """The most tokens by which the history can run ahead of `settled`. 0 unless drafters nest."""
    live_rows: Int[Array, ""] | None = None
    """How many rows are being decoded or about to be, where that sets the cost of a forward pass
    and where a proposal cannot change the tokens. See `rows`."""
    processors: Processors = Processors()
    """In `propose` and `observe`, the request's logits processors, with their states after the
    history. A drafter that has logits is accepted more often if it applies them too."""
    hidden: Taps | None = None
    """If the drafter has `taps`: the target's hidden states for the history without the root. In
    every call, `hidden.window` reads any part of them without the cost of the whole capacity."""
    shared: State = None
    """What `Drafter.init_shared` and `Drafter.learn` have made of the scope's requests so far."""
    scopes: Int[Array, " B"] | None = None
    """A number for each row's scope, for a drafter that `separates_scopes`. None stands for 0."""
    allocate: Callable[[Model, int, int, int], Cache] | None = static(default=None)
    """What `new_cache` calls, where there are pages."""

    def new_cache(self, model: Model, slots: int) -> Cache:
        """In `init`: an empty cache for a draft model, in pages if the model allows that.

        Rows with a common prefix share its pages, so entry `i` may depend only on the tokens up to
        `i + 1`. `slots` is as in `Model.init_cache`.
        """
        batch, capacity = self.history.tokens.shape
        sizes = batch, min(capacity, model.max_context), slots
        cache = self.allocate(model, *sizes) if self.allocate else model.init_cache(*sizes)
        return for_texts(model, cache, self.history.length)

    @property
    def rows(self) -> Int[Array, ""] | int:
        """How many rows share the target's forward pass, for weighing draft tokens against time."""
        return len(self.room) if self.live_rows is None else self.live_rows


@pytree
class Review:
    """The result of verifying a proposal, as `Drafter.observe` receives it.

    In `logits` and `taps`, the root is at index 0 and slot `i` is at `i + 1`.
    """

    proposal: Proposal
    """What the target scored. A combinator may have merged the drafter's own proposal into it."""
    slots: Int[Array, "B own"]
    """For each slot of the drafter's own proposal, its slot in `proposal`, or -1 if it was not
    scored. A drafter that looks up its own nodes through this also works inside `Merge`."""
    path: Int[Array, "B D"]
    """The accepted slots of `proposal`, from the root's child down. Only the first `accepted`
    entries are real."""
    accepted: Int[Array, " B"]
    """How many draft tokens verification accepted, without the bonus token. An EOS or the token
    limit can cut the round short, so the history may have grown by fewer than `accepted + 1`."""
    distributions: Distributions
    """The target's distributions at every node. Its `history` is the text before the round."""
    taps: tuple[Float[Array, "B N+1 H"], ...] = ()
    """The target's hidden states at every node, one array for each entry of `Drafter.taps`."""

    @property
    def logits(self) -> Float[Array, "B N+1 V"]:
        """The target's raw logits after the root and after each slot, rejected ones included."""
        return self.distributions.logits


class Drafter(abc.ABC):
    """Proposes draft tokens for the target to verify. Only `slots` and `propose` are required.

    Subclasses are `@pytree` classes, which are frozen, so whatever changes lives in a state that
    the loop carries. The loop calls `check` on the host, and then, under `jit`, `init` once,
    `read_prompt` until the prompt is read, `propose` and `observe` in every round, and `report` at
    the end. These are traced: they see shapes, not values. `specdec.rounds` runs all but `report`
    eagerly, for debugging.

    With an exact verifier, wrong draft tokens cost time but do not change the output. A broken
    drafter therefore looks merely slow, so test yours with `specdec.testing.check_drafter`.

    Every array of the state has the batch on its first axis: `init` runs for the next prompt alone,
    and its state is written into a free row. What all rows have in common goes into `init_shared`.
    """

    @property
    @abc.abstractmethod
    def slots(self) -> int:
        """The number of slots `N` in every proposal. It sets shapes, so it must be static."""

    @property
    def depth(self) -> int:
        """The most draft tokens that one round can accept, `D`. It must be static.

        Nodes that lie deeper are scored, but never accepted.
        """
        return self.slots

    @property
    def branches(self) -> bool:
        """Whether a proposal can be a tree.

        False promises that every proposal comes from `Proposal.chain`, which block verification
        needs. Breaking the promise raises `SpecdecError` when the loop is traced.
        """
        return True

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's hidden states that this drafter reads.

        Tap `i` is the state after `i` layers. The states arrive in this order, in `Context.taps`
        for the prompt and in `Review.taps` afterwards.
        """
        return ()

    def slots_for(self, rows: int) -> int:
        """How many leading slots are verified in a batch of that many rows. By default, all.

        Every slot of every row costs some time in every round, idle rows included.
        """
        return self.slots

    def check(self, target: Model) -> None:  # noqa: B027
        """Refuses a target that this drafter cannot work with.

        It runs on the host before anything compiles, so it may read `target.info`.

        Args:
            target: The model that will verify the proposals.

        Raises:
            SpecdecError: With a message that names the mismatch.
        """

    def init(self, context: Context) -> State:
        """Builds the state, for each prompt, after the target's prefill.

        Args:
            context: Its history is the prompt, and its `taps` hold the prompt's hidden states.

        Returns:
            Any pytree of arrays, by default None. `propose` and `observe` must return states of the
            same structure, shapes and dtypes, or JAX refuses to trace the loop.
        """
        return None

    def reuse_prefix(
        self, state: State, earlier: State, context: Context, length: Int[Array, " B"]
    ) -> State:
        """Takes over what an earlier request has read, between `init` and `read_prompt`. Optional.

        It may only save time: the proposals must be those that reading the prompt would give.

        Args:
            state: What `init` returned.
            earlier: What `kept` took of an earlier request, after `read_prompt` or any round.
            context: As for `read_prompt`.
            length: `[B]` how many leading tokens the texts share. The root is not among them.

        Returns:
            A state of the same structure. By default it is `state`, so the prompt is read again.
        """
        return state

    def kept(self, state: State) -> State:
        """The part of a state that `reuse_prefix` reads, which is stored with each cached prefix.

        Keep the structure and put None for the rest, since `reuse_prefix` may get a whole state.
        By default it is all of it if the class overrides `reuse_prefix`, and else None.
        """
        return None if type(self).reuse_prefix is Drafter.reuse_prefix else state

    def read_prompt(self, state: State, context: Context, stop: Int[Array, ""]) -> State:
        """Does the slow part of `init`, such as a draft model's prefill, in parts.

        It is called after `init`, with a rising `stop` that at last covers every prompt. Ctrl-C is
        heard between the calls. A drafter that wraps this one may never call it, so `propose` must
        catch up by itself.

        Args:
            state: What `init` or the last call returned.
            context: As for `init`, but without `taps`.
            stop: The position before which to read.

        Returns:
            A state of the same structure. By default, it is unchanged.
        """
        return state

    @abc.abstractmethod
    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        """Drafts the tokens that may follow the history, at the start of each round.

        The whole batch is called at once, finished rows included. A row's proposal must not depend
        on the other rows. Do not assume that the proposal is verified as it is: a combinator may
        merge, cut or drop it, and the next call's history shows what was kept.

        Args:
            state: What `init` or the last `observe` returned.
            context: The text so far, the sampling settings and this round's noise.

        Returns:
            A `Proposal` with `tokens` of shape `[B, slots]`, and the new state. A count of 0 makes
            the round a plain decoding step for that row. Wrong shapes raise `SpecdecError` when the
            loop is traced. Tokens, parents and counts that are out of range are clipped silently.
        """

    def observe(self, state: State, context: Context, review: Review) -> State:
        """Updates the state at the end of each round, after the target has committed its tokens.

        Args:
            state: What this round's `propose` returned.
            context: Its history already includes the accepted tokens and the bonus token. Its
                `room` is still that of the round's start, so 0 marks the rows that took no part.
            review: What the target scored and accepted. Rows that took no part hold nothing useful.

        Returns:
            The state for the next round. By default, it is unchanged.
        """
        return state

    def init_shared(self, target: Model) -> State:
        """Builds what outlives a request, such as a table of earlier answers. By default None.

        It has no batch axis, and every method finds it in `Context.shared`. It lasts through a call
        of `generate` and for the life of an `Engine`, which keeps one for each scope.
        """
        return None

    def separates_scopes(self, shared: State) -> bool:
        """Promises that a row reads only what rows with its number in `Context.scopes` have taught.

        One shared state then serves all scopes. Otherwise each has its own, so their rows take
        turns instead of running as one batch. `shared` may hold shapes alone.
        """
        return shared is None

    def learn(self, shared: State, context: Context, review: Review) -> State:
        """Updates the shared state after `observe`, from the rows whose `context.room` is not 0.

        It is called only with a verifier whose tokens do not depend on the proposals, as `Match`.

        Args:
            shared: What `init_shared` or the last call returned.
            context: As for `observe`.
            review: As for `observe`, but its `slots` mean nothing.

        Returns:
            A state of the same structure. By default, it is unchanged.
        """
        return shared

    def report(self, state: State) -> dict[str, Array]:
        """Gives figures for `result.stats.drafter`, after a row's last round.

        Args:
            state: The latest state.

        Returns:
            Arrays by name, each with a leading batch axis. Every result gets its own row, as a
            Python scalar if the array has shape `[B]`.
        """
        return {}


@pytree
class DrafterWrapper(Drafter):
    """A base for a drafter around another. The state is a pair: that one's, and then its own.

    A subclass writes `init`, `propose` and `observe`. The others but `slots_for` are passed on.
    """

    drafter: Drafter

    @property
    def slots(self) -> int:
        return self.drafter.slots

    @property
    def depth(self) -> int:
        return self.drafter.depth

    @property
    def branches(self) -> bool:
        return self.drafter.branches

    @property
    def taps(self) -> tuple[int, ...]:
        return self.drafter.taps

    def check(self, target: Model) -> None:
        self.drafter.check(target)

    def reuse_prefix(self, state: State, earlier: State, context: Context, length: Array) -> State:
        return self.drafter.reuse_prefix(state[0], earlier[0], context, length), state[1]

    def kept(self, state: State) -> State:
        return self.drafter.kept(state[0]), None

    def read_prompt(self, state: State, context: Context, stop: Array) -> State:
        return self.drafter.read_prompt(state[0], context, stop), state[1]

    def init_shared(self, target: Model) -> State:
        return self.drafter.init_shared(target)

    def separates_scopes(self, shared: State) -> bool:
        is_passed_on = type(self).init_shared is DrafterWrapper.init_shared
        return self.drafter.separates_scopes(shared) if is_passed_on else shared is None

    def learn(self, shared: State, context: Context, review: Review) -> State:
        return self.drafter.learn(shared, context, review)

    def report(self, state: State) -> dict[str, Array]:
        return self.drafter.report(state[0])
