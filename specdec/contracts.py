"""What models, drafters and verifiers promise each other.

Axes: `B` rows of the batch, `T` tokens in one pass, `S` tentative slots of a cache, `N` slots of
a proposal, `D` its greatest depth, `C` the capacity of a text, `V` the vocabulary, `H` the hidden
width. Token ids, indices and counts are int32.
"""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.pytrees import pytree, static

if TYPE_CHECKING:
    from specdec.decoding.noise import Noise
    from specdec.decoding.sampling import Distributions, Sampling

Cache = Any
State = Any

ROOT = -1
"""The parent of a node that follows the text directly."""

MOST_SLOTS = 1024
"""The largest proposal. Tree arithmetic grows with its square."""


class TextCodec(Protocol):
    """A tokenizer with its chat template."""

    @property
    def has_chat_template(self) -> bool: ...

    @property
    def vocabulary(self) -> Mapping[str, int]:
        """Every token's id, added tokens included."""

    @property
    def fingerprint(self) -> str:
        """A hex digest of `vocabulary`."""

    @property
    def longest_token(self) -> int:
        """The most characters that one token stands for."""

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """The ids of raw text, with the tokenizer's own BOS unless `special_tokens` is off."""

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids of a conversation, ending where the assistant's answer starts."""

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`. Special tokens and unknown ids give none."""


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """What the host knows about a model.

    All instances compare equal, so that as a static field it never causes a compilation. For the
    same reason, traced code must not read it.
    """

    name: str = dataclasses.field(default="model", compare=False)
    tokenizer: TextCodec | None = dataclasses.field(default=None, compare=False)
    eos_ids: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    folder: str | None = dataclasses.field(default=None, compare=False)
    """Where its config and tokenizer lie, if it came from a checkpoint."""


@pytree
class Drawing:
    """How the next tokens are drawn, for a model that makes choices of its own."""

    history: "History"
    """The text up to the root."""
    sampling: "Sampling"
    noise: "Noise"


@pytree
class Nodes:
    """Tokens for a model to score, in the tentative slots from `start` on.

    Only the first `count` tokens of a row are live. The others must leave no trace, and may
    overhang the slots.
    """

    tokens: Int[Array, "B T"]
    positions: Int[Array, "B T"]
    """The committed length plus the depth. May pass the model's context: stay finite there."""
    parents: Int[Array, "B S"]
    """For every tentative slot, earlier ones too: a lower slot, or `ROOT`."""
    start: Int[Array, " B"]
    count: Int[Array, " B"]
    is_chain: bool = static(default=False)
    """A promise that each slot's parent is the slot before it."""
    is_prompt: bool = static(default=False)
    """The tokens are given text, and no token is drawn from their logits."""
    drawing: Drawing | None = None

    @classmethod
    def chain(
        cls, tokens: Int[Array, "B T"], committed: Int[Array, " B"], count: Int[Array, " B"]
    ) -> "Nodes":
        """Text that directly follows the `committed` tokens in the cache."""
        steps = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        return cls(tokens, committed[:, None] + steps, steps - 1, 0 * count, count, is_chain=True)


@pytree
class Scores:
    """A model's answer to `Nodes`. Entries of dead tokens mean nothing."""

    logits: Float[Array, "B T V"]
    taps: tuple[Float[Array, "B T H"], ...] = ()


@pytree
class HeadStart:
    """What a drafter has already done of the target's pass over the root and the proposal."""

    cache: Cache
    """The target's, with the same committed text. Its slots are right for the first `layers`."""
    hidden: Float[Array, "B N+1 H"]
    """The states after those layers."""
    layers: int = static()


class Model(abc.ABC):
    """A next-token predictor with a cache. Subclasses are `@pytree` classes with weights as leaves.

    A cache holds committed text and, after it, a tree of tentative slots.
    """

    info: ModelInfo = ModelInfo()

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int:
        """The width of the logits."""

    @property
    def max_context(self) -> int:
        """The longest text, prompt and answer together."""
        return 2**30

    @property
    def exact(self) -> bool:
        """False if the logits only approximate those of the loaded weights."""
        return True

    @property
    def skips_dead_tokens(self) -> bool:
        """Whether a pass costs what its live tokens cost, and not what its shape does."""
        return False

    @abc.abstractmethod
    def init_cache(self, batch: int, capacity: int, slots: int) -> Cache:
        """An empty cache for `capacity` committed tokens and `slots` tentative ones a row."""

    @abc.abstractmethod
    def extend(
        self, cache: Cache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, Cache]:
        """Scores `nodes` tentatively. Each sees the committed text, its ancestors and itself.

        Tap `i` is the hidden state after `i` layers, before any final norm.
        """

    @abc.abstractmethod
    def commit(
        self, cache: Cache, count: Int[Array, " B"], path: Int[Array, "B D"] | None = None
    ) -> Cache:
        """Appends the slots `path[:count]` to the committed text; by default, the first `count`.

        That frees all tentative slots of the row. A row with `count == 0` keeps them as they are.
        """

    def resume(
        self, begun: HeadStart, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, Cache]:
        """`extend`, which may leave out the work that is already done."""
        return self.extend(begun.cache, nodes, taps)

    def report(self, cache: Cache) -> dict[str, Array]:
        """Arrays with a leading batch axis. A target's join its drafter's in the statistics."""
        return {}


@pytree
class Proposal:
    """A tree of guesses. The first `count` slots of a row are live; parents precede children."""

    tokens: Int[Array, "B N"]
    parents: Int[Array, "B N"]
    count: Int[Array, " B"]
    log_probs: Float[Array, "B N V"] | None = None
    """What each token was really drawn from, given its earlier siblings. None means one-hot."""
    chances: Float[Array, "B N"] | None = None
    """An estimate that each node is accepted, its ancestors included. Affects only speed."""
    score_only: Bool[Array, "B N"] | None = None
    """Nodes that the target scores for the drafter's benefit, and that are never accepted."""
    is_chain: bool = static(default=False)
    head_start: HeadStart | None = None
    """From a drafter that works in the target's cache. It holds for these very tokens only."""

    @classmethod
    def chain(
        cls,
        tokens: Int[Array, "B N"],
        count: Int[Array, " B"] | None = None,
        *,
        log_probs: Float[Array, "B N V"] | None = None,
        chances: Float[Array, "B N"] | None = None,
    ) -> "Proposal":
        """One run of tokens a row, all live unless `count` says otherwise."""
        batch, slots = tokens.shape
        parents = jnp.broadcast_to(jnp.arange(slots) - 1, tokens.shape)
        count = jnp.full(batch, slots) if count is None else count
        return cls(tokens, parents, count, log_probs, chances, is_chain=True)

    @property
    def live(self) -> Bool[Array, "B N"]:
        return jnp.arange(self.tokens.shape[1]) < self.count[:, None]

    @property
    def candidates(self) -> Bool[Array, "B N"]:
        """The nodes that a verifier may accept."""
        return self.live if self.score_only is None else self.live & ~self.score_only


@pytree
class Outcome:
    """A verdict: the deepest accepted slot, or `ROOT`, and the token that follows it."""

    node: Int[Array, " B"]
    token: Int[Array, " B"]


@pytree
class History:
    """Prompt and output so far, unpadded from index 0. Entries from `length` on mean nothing."""

    tokens: Int[Array, "B C"]
    length: Int[Array, " B"]

    def window(self, start: Int[Array, " B"], width: int) -> Int[Array, "B width"]:
        """`width` tokens from `start` on, with -1 outside the text."""
        index = start[:, None] + jnp.arange(width)
        inside = (index >= 0) & (index < self.length[:, None])
        return jnp.where(inside, jnp.take_along_axis(self.tokens, index, 1, mode="clip"), -1)

    def last(self, width: int) -> Int[Array, "B width"]:
        """The last `width` tokens, with -1 before the text's start."""
        return self.window(self.length - width, width)

    def append(self, tokens: Int[Array, "B T"], count: Int[Array, " B"]) -> "History":
        """Adds the first `count` of `tokens` to each row."""
        return History(write_rows(self.tokens, self.length, tokens, count), self.length + count)


@pytree
class Context:
    """All that a drafter may know about the decode."""

    history: History
    room: Int[Array, " B"]
    """How many more tokens each row may get. 0 marks a row whose state should rest."""
    settled: Int[Array, " B"]
    """How much of the history is final: all of it, unless the target is itself a draft."""
    sampling: "Sampling"
    noise: "Noise"
    target: Model
    cache: Cache
    """The target's cache."""
    taps: tuple[Float[Array, "B T H"], ...] = ()
    """In `init`, the hidden states that the drafter asked for, at all but a prompt's last token."""
    horizon: int = static(default=0)
    """The most tokens by which the history can run ahead of `settled`."""


@pytree
class Review:
    """What became of a proposal. In `logits` and `taps`, the root is 0 and slot `i` is `i + 1`."""

    proposal: Proposal
    """What the target scored. A combinator may have merged the drafter's own proposal into it."""
    slots: Int[Array, "B own"]
    """Where each slot of the drafter's own proposal went, or -1 if it was not scored."""
    path: Int[Array, "B D"]
    accepted: Int[Array, " B"]
    """How many entries of `path` were accepted."""
    distributions: "Distributions"
    taps: tuple[Float[Array, "B N+1 H"], ...] = ()

    @property
    def logits(self) -> Float[Array, "B N+1 V"]:
        return self.distributions.logits


class Drafter(abc.ABC):
    """A way of guessing. Subclasses are `@pytree` classes; their state is any pytree."""

    @property
    @abc.abstractmethod
    def slots(self) -> int:
        """The static size `N` of every proposal."""

    @property
    def depth(self) -> int:
        """The longest path that can be accepted."""
        return self.slots

    @property
    def branches(self) -> bool:
        """False promises that every proposal is a `Proposal.chain`."""
        return True

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's hidden states that this drafter reads."""
        return ()

    def check(self, target: Model) -> None:  # noqa: B027
        """Raises `SpecdecError` if this cannot draft for `target`. Runs on the host."""

    def init(self, context: Context) -> State:
        """The state before the first round, when the history is the prompt."""
        return None

    @abc.abstractmethod
    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        """Guesses what follows the history."""

    def observe(self, state: State, context: Context, review: Review) -> State:
        """Learns from a round. The history already includes the round's tokens."""
        return state

    def report(self, state: State) -> dict[str, Array]:
        """Arrays with a leading batch axis, for `result.stats.drafter`."""
        return {}


class Verifier(abc.ABC):
    """A rule of acceptance. Subclasses are `@pytree` classes, and know no model."""

    @property
    def exact(self) -> bool:
        """Whether the output follows the target's distribution."""
        return True

    @property
    def shares_noise(self) -> bool:
        """Whether noise is keyed by position alone. Rejection rules need it fresh every round."""
        return False

    def check(self, drafter: Drafter) -> None:  # noqa: B027
        """Raises `SpecdecError` if this rule cannot judge `drafter`."""

    def draft_sampling(self, sampling: "Sampling") -> "Sampling":
        """The settings that drafters are given."""
        return sampling

    @abc.abstractmethod
    def verify(self, proposal: Proposal, target: "Distributions", noise: "Noise") -> Outcome:
        """Picks a path of `proposal.candidates`, and the token after it."""


def write_rows(buffer: Array, start: Array, values: Array, count: Array) -> Array:
    """Writes `values[b, :count[b]]` at `buffer[b, start[b]:]`. What overhangs is dropped."""
    steps = jnp.arange(values.shape[1])
    index = jnp.where(steps < count[:, None], start[:, None] + steps, buffer.shape[1])
    return jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(buffer, index, values)
