"""The `Model` contract: scoring a tree of tokens on top of a KV cache."""

import abc
import dataclasses
import inspect
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.contracts.history import History, Source
from specdec.contracts.model_info import ModelInfo
from specdec.contracts.noise import Noise
from specdec.contracts.sampling import Sampling
from specdec.errors import SpecdecError
from specdec.pytrees import pytree, static

Cache = Any
"""A model's KV cache or recurrent state: any pytree of arrays. Only the model looks inside."""


@pytree
class Drawing:
    """How the next tokens will be sampled, for a model that samples inside its forward pass."""

    history: History
    """The text up to and including the root."""
    sampling: Sampling
    """The settings that verification will use."""
    noise: Noise
    """The noise for this pass. If it is shared, verification uses the same."""


@pytree
class Nodes:
    """The input of a forward pass: tokens to score, and their places in the cache's tree.

    Token `t` of a row goes into tentative slot `start + t`. These slots are the cache's, not a
    proposal's: the loop puts the root in slot 0, and draft token `i` in slot `i + 1`. Only the
    first `count` tokens of a row are *live*. The others are *dead* padding, which must not affect a
    live token or the cache, and may overhang the last slot.
    """

    tokens: Int[Array, "B T"]
    """The ids to score."""
    positions: Int[Array, "B T"]
    """Each token's position in the text: the committed length plus its number of tentative
    ancestors. It may exceed the model's context, where the logits must still be finite."""
    parents: Int[Array, "B S"]
    """The parent of every tentative slot, including those that earlier passes filled: a lower slot,
    or `ROOT` for a token that directly follows the committed text."""
    start: Int[Array, " B"]
    """The first slot to write. Earlier slots keep their contents, so a tree can grow by passes."""
    count: Int[Array, " B"]
    """How many tokens of each row are live. It is 0 for a row that sits this pass out."""
    is_chain: bool = static(default=False)
    """A promise that each slot's parent is the slot before it, so that a causal mask is enough."""
    is_prompt: bool = static(default=False)
    """Whether this is prefill: the tokens are given text, and none is sampled from their logits."""
    drawing: Drawing | None = None
    """How tokens will be sampled from the logits, where the caller knows. Most models ignore it."""

    @classmethod
    def chain(
        cls, tokens: Int[Array, "B T"], committed: Int[Array, " B"], count: Int[Array, " B"]
    ) -> "Nodes":
        """Nodes for a run of text that directly follows the committed tokens.

        Args:
            tokens: `[B, T]` ids, which go into the slots from 0 on.
            committed: `[B]` how many tokens the cache has committed.
            count: `[B]` how many of `tokens` are live.
        """
        steps = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        start = jnp.zeros_like(count)
        return cls(tokens, committed[:, None] + steps, steps - 1, start, count, is_chain=True)


@pytree
class Scores:
    """The output of a forward pass, in the order of `Nodes.tokens`. Dead entries mean nothing."""

    logits: Float[Array, "B T V"]
    """The raw logits of the token that follows each node, before any logits processor."""
    taps: tuple[Float[Array, "B T H"], ...] = ()
    """The hidden states that `extend` was asked for, in the order of its `taps`."""


@pytree
class HeadStart:
    """The part of the verification pass that a self-drafting method has already computed."""

    cache: Cache
    """The target's KV cache, with the same committed text. In the first `layers` layers, its
    tentative slots already hold the root and the proposal."""
    hidden: Float[Array, "B N+1 H"]
    """The hidden states of the root and the draft tokens after those layers."""
    layers: int = static()
    """How many leading layers have run."""


class Model(abc.ABC):
    """A next-token predictor with a KV cache, usable as a target or as a draft model.

    Subclasses are `@pytree` classes with their weights as leaves. A cache holds each row's
    *committed* text and, after it, a tree of *tentative* slots. `extend` fills slots, and `commit`
    keeps one path of them, which is how rejected draft tokens are rolled back.

    All methods are traced under `jit`, and must return caches of unchanged structure, shapes and
    dtypes. A token's logits must depend only on the text before it: not on other rows, siblings or
    dead tokens, nor on how the text was divided into passes. The loop cannot detect a breach, and
    speculation then changes the output, so test a model with `specdec.testing.check_model`.
    """

    info: ModelInfo = ModelInfo()
    """The name, tokenizer and EOS ids. Only code on the host may read it."""

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int:
        """The width `V` of the logits. It must be static."""

    @property
    def max_context(self) -> int:
        """The most tokens of prompt and answer together. A row ends when it gets there."""
        return 2**30

    @property
    def exact(self) -> bool:
        """False if the logits only approximate those of the loaded weights.

        A target that is not exact gives results with `exact=False`. A draft model's is ignored.
        """
        return True

    @property
    def skips_dead_tokens(self) -> bool:
        """Whether the cost of a pass depends on its live tokens alone, and not on its shape.

        It also promises the same bits however a text is cut into passes, as the CPU kernels give.
        Prefill then takes shorter turns, and drafts are sized by the rows that are running.
        """
        return False

    @property
    def is_paged(self) -> bool:
        """Whether a row costs only what its text uses, whatever its capacity.

        Each `ops.KV` of the cache that is no ring is then moved into pages that all rows draw on,
        so only `ops.attention` and `ops.keep_path` may touch it.
        """
        return False

    @property
    def has_encoder(self) -> bool:
        """Whether the logits depend on a `Source` too, which `condition` must read first."""
        return False

    @abc.abstractmethod
    def init_cache(self, batch: int, capacity: int, slots: int) -> Cache:
        """Allocates an empty cache, before prefill.

        Args:
            batch: The number of rows `B`. All three arguments are Python integers.
            capacity: The most tokens that a row will commit.
            slots: The most tentative tokens that a row will hold in addition to those.

        Returns:
            A pytree of arrays at their full size, since nothing can grow inside the loop. Each has
            the batch on its first axis, which is how a row is given to another prompt.
        """

    @abc.abstractmethod
    def extend(
        self, cache: Cache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, Cache]:
        """Runs one forward pass, and stores its tokens in the cache's tentative slots.

        A target is called for each chunk of the prompt and then once a round. A draft model is
        called several times between commits. Each live token attends to the committed text, its
        ancestors and itself. The committed text and the slots before `nodes.start` must not change.

        Args:
            cache: From `init_cache`, `extend` or `commit`.
            nodes: `[B, T]` tokens, with their positions and parents. `T` differs between callers.
            taps: Static indices of hidden states to return. Tap `i` is the state after `i` layers,
                before any final norm. Only drafters that read hidden states ask for them.

        Returns:
            `Scores` with logits of shape `[B, T, V]` and one `[B, T, H]` array a tap, and the new
            cache.
        """

    @abc.abstractmethod
    def commit(
        self, cache: Cache, count: Int[Array, " B"], path: Int[Array, "B D"] | None = None
    ) -> Cache:
        """Appends a path of tentative slots to the committed text, and frees all the row's slots.

        It is called after each chunk of prefill and after each verification.

        Args:
            cache: A cache whose slots `extend` has filled.
            count: `[B]` how many slots to keep. A row with 0 must keep its tentative slots as they
                are, because a draft model may still be using them.
            path: `[B, D]` the slots to keep, each the child of the one before, starting from a
                child of `ROOT`. Entries from `count` on mean nothing, and may be out of range. None
                means the slots 0, 1, 2 and so on.

        Returns:
            A cache that behaves as if only the kept tokens had ever been scored.
        """

    def condition(self, cache: Cache, source: Source) -> Cache:
        """Runs the encoder, once, before prefill. It is called only if `has_encoder` is true.

        Args:
            cache: From `init_cache`. The keys and values of cross-attention go into it.
            source: Each row's text or audio. A text fits the cache's capacity. A row whose length
                is 0 must keep what it has.

        Returns:
            The cache. By default, it is unchanged.
        """
        return cache

    def regime(self, prompt_length: Any, text_length: Any) -> Any:
        """For rope scaling by which a token's key depends on the length of the text. Optional.

        Args:
            prompt_length: An integer, or `[B]` of them.
            text_length: The length that is about to be prefilled, with any part of the answer.

        Returns:
            Integers, which are equal for texts whose common tokens have equal keys. They are passed
            to `with_regime` before prefill. By default None: there is only one regime.
        """
        return None

    def with_regime(self, cache: Cache, regime: Int[Array, " B"]) -> Cache:
        """Notes in an empty cache what `regime` has returned, unless that was None."""
        return cache

    @property
    def rereads_at(self) -> int | None:
        """The length at which a growing text changes its regime, and is prefilled again."""
        return None

    def rewind_cache(self, cache: Cache, length: Int[Array, " B"]) -> Cache | None:
        """Takes committed tokens back, so that another prompt can reuse a prefix. Optional.

        Args:
            cache: A cache that has committed at least `length` tokens.
            length: `[B]` how many of them to keep.

        Returns:
            A cache that behaves as if only those had been scored. By default None, which says that
            this kind of cache can only be continued where it stands.
        """
        return None

    def resume(
        self, begun: HeadStart, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, Cache]:
        """Verifies a proposal that carries a `HeadStart`, in place of `extend`.

        Overriding it only saves time: the default repeats the whole forward pass.

        Args:
            begun: The cache to use, and the hidden states that the drafter has already computed.
            nodes: The root and the draft tokens, as for `extend`.
            taps: As for `extend`.

        Returns:
            What `extend` would return.
        """
        return self.extend(begun.cache, nodes, taps)

    def embed(self, nodes: Nodes, *, raw: bool = False) -> Float[Array, "B T H"]:
        """Embeds tokens. Optional: only heads that borrow the target's embedding call it.

        Args:
            nodes: `[B, T]` tokens, with their positions.
            raw: Gives the table's rows as they are stored, without any scale or positions.

        Returns:
            `[B, T, H]` the hidden states that enter the first layer.
        """
        raise self._lacks("embed", "embedding")

    def logits(
        self,
        hidden: Float[Array, "B T H"],
        count: Int[Array, " B"] | None = None,
        *,
        raw: bool = False,
    ) -> Float[Array, "B T V"]:
        """Applies the output head. Optional: only heads that borrow the target's call it.

        Args:
            hidden: `[B, T, H]` states like those after the last layer.
            count: `[B]` how many leading states of each row are live. None means all.
            raw: Applies the output matrix alone, without the final norm or any cap.

        Returns:
            `[B, T, V]` logits in float32.
        """
        raise self._lacks("logits", "output matrix")

    def report(self, cache: Cache) -> dict[str, Array]:
        """Gives figures that join the drafter's in `result.stats.drafter`, if this is the target.

        Args:
            cache: The cache after the last round or slice of rounds.

        Returns:
            Arrays by name, each with a leading batch axis.
        """
        return {}

    def _lacks(self, method: str, table: str) -> SpecdecError:
        return SpecdecError(
            f"The drafter borrows the target's {table}, and {type(self).__name__} does not "
            f"implement `Model.{method}`. Add that method, or use another drafter."
        )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A subclass may have a field of such a name, whose default must not become the method.
        optional = {"embed", "logits", "condition"}
        for name in inspect.get_annotations(cls).keys() & optional - vars(cls).keys():
            setattr(cls, name, dataclasses.field())


def for_texts(model: Model, cache: Cache, length: Array, written: Array | int = 0) -> Cache:
    """An empty cache in the regime of these texts, whose last `written` tokens are an answer."""
    regime = model.regime(length - written, length)
    return cache if regime is None else model.with_regime(cache, regime)


@pytree
class ModelWrapper(Model):
    """A model that changes how another one scores tokens, and leaves everything else to it."""

    model: Model

    @property
    def max_context(self) -> int:
        return self.model.max_context

    @property
    def skips_dead_tokens(self) -> bool:
        return self.model.skips_dead_tokens

    @property
    def is_paged(self) -> bool:
        return self.model.is_paged

    @property
    def has_encoder(self) -> bool:
        return self.model.has_encoder

    def condition(self, cache: Cache, source: Source) -> Cache:
        return self.model.condition(cache, source)

    @property
    def rereads_at(self) -> int | None:
        return self.model.rereads_at

    def regime(self, prompt_length: Any, text_length: Any) -> Any:
        return self.model.regime(prompt_length, text_length)

    def with_regime(self, cache: Cache, regime: Array) -> Cache:
        return self.model.with_regime(cache, regime)

    def init_cache(self, batch: int, capacity: int, slots: int) -> Cache:
        return self.model.init_cache(batch, capacity, slots)

    def commit(self, cache: Cache, count: Array, path: Array | None = None) -> Cache:
        return self.model.commit(cache, count, path)
