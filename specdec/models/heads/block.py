"""The head of DFlash, DFlash 2 and DSpark, which predicts a whole block in one forward pass."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.contracts import Model, Nodes
from specdec.models.heads.block_layers import context_writer
from specdec.models.heads.draft_head import DraftHead
from specdec.models.heads.transitions import Features, Transition
from specdec.models.layers import Hidden
from specdec.models.parameters import Parameter, module
from specdec.models.transformer import KVCache
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static


@pytree
class BlockHead(DraftHead):
    """Layers that read the *anchor*, which is the text's last token, followed by mask tokens.

    They attend to the *context*: the target's hidden states at all tokens before the anchor.

    Attributes:
        block: The slots of a block, the anchor's included.
        anchor_predicts: Whether each slot predicts the token after it. If not, each mask token
            predicts the token in its own place, and a block gives one draft token fewer.
        transition: What the previous draft token adds to a slot's logits.
        confidence_inputs: The width of what the confidence head reads: a slot's hidden state, and
            perhaps the previous token's row of the transition. 0 if there is none.
        tap_norms: Empty, or for each tap the target's norm that it passes first, if any.
    """

    kind = "block"

    _: dataclasses.KW_ONLY
    block: int = static()
    mask_token: int = static()
    anchor_predicts: bool = static()
    transition: Transition | None = static(default=None)
    confidence_inputs: int = static(default=0)
    logit_scale: float = static(default=1.0)
    tap_norms: tuple[ops.Norm | None, ...] = dataclasses.field(default=(), repr=False)

    @property
    def length(self) -> int:
        """The draft tokens that a whole block gives."""
        return self.block - self.first_slot

    @property
    def first_slot(self) -> int:
        """The slot that predicts the first draft token."""
        return 0 if self.anchor_predicts else 1

    def declare(self) -> Any:
        width, size = self.config.width, self.config.vocab_size
        tree = super().declare() | {
            "fuse": module(Parameter("matrix", (width, len(self.taps) * width))),
            "context_norm": module(Parameter("plain", (width,))),
        }
        if self.transition:
            # A quantized copy of the target's output matrix has the full vocabulary too.
            tree |= self.transition.declare(width, size, self.output_size or size)
        if self.confidence_inputs:
            tree["confidence"] = module(Parameter("plain", (1, self.confidence_inputs)), bias=True)
        return tree

    def context(self, taps: Sequence[Hidden], count: Int[Array, " B"] | None = None) -> Hidden:
        """What every layer makes its keys and values from."""
        pairs = itertools.zip_longest(taps, self.tap_norms)
        taps = [tap if norm is None else ops.normalize(tap, norm) for tap, norm in pairs]
        fused = self.weights(count).dense("fuse", jnp.concatenate(taps, -1))
        return self.normalize("context_norm", fused)

    def read(self, cache: KVCache, taps: Sequence[Hidden], count: Int[Array, " B"]) -> KVCache:
        """Commits the context of the next `count` tokens, given the target's states at them."""
        nodes = Nodes.chain(jnp.zeros(taps[0].shape[:2], jnp.int32), cache.length, count)
        context, layers = self.context(taps, count), range(self.config.layers)
        _, cache = self.stack.run_layers(context, cache, nodes, layers, context_writer)
        return self.stack.commit(cache, count)

    def predict(
        self, target: Model, cache: KVCache, anchor: Int[Array, " B"], length: int, count: Array
    ) -> tuple[Float[Array, "B length H"], KVCache]:
        """The normalized hidden states that predict the `length` tokens after the anchor.

        A row's block is only as long as its `count` of draft tokens needs. Nothing is committed.
        """
        tokens = self._masked(anchor, self.first_slot + length)
        nodes = Nodes.chain(tokens, cache.length, jnp.where(count > 0, self.first_slot + count, 0))
        states, cache = self.stack.run_layers(
            self.embed(target, nodes), cache, nodes, range(self.config.layers)
        )
        return self.normalize("final_norm", states[-1][:, self.first_slot :]), cache

    def predict_at(
        self,
        target: Model,
        context: Hidden,
        tokens: Int[Array, "B T"],
        text: ops.Mask,
        anchors: Int[Array, "B A"],
        remat: bool = False,
    ) -> Float[Array, "B A length H"]:
        """`predict` for training: whole blocks at several `anchors`, which index the tokens.

        A block sees itself, and the context of the tokens that its anchor sees in the `text`.
        """
        batch, size = tokens.shape
        blocks = lax.collapse(self._masked(pick(tokens, anchors), self.block), 1)
        positions = pick(text.positions, anchors)[..., None] + jnp.arange(self.block)
        positions = lax.collapse(positions, 1)
        before = pick(text.mask, anchors) & (anchors[..., None] != jnp.arange(size))
        # Each token of the context is a group of its own, and so is each block.
        groups = jnp.concatenate(
            [jnp.arange(size), size + jnp.arange(blocks.shape[1]) // self.block]
        )
        sees_context = jnp.pad(
            jnp.repeat(before, self.block, 1), ((0, 0), (size, 0), (0, blocks.shape[1]))
        )
        mask = ops.Mask(
            jnp.concatenate([text.positions, positions], 1),
            sees_context | (groups[:, None] == groups),
            jnp.concatenate(
                [text.positions, pick(text.positions, anchors).repeat(self.block, 1)], 1
            ),
        )
        zeros = jnp.zeros(batch, jnp.int32)
        hidden = self.embed(target, Nodes.chain(blocks, zeros, zeros + blocks.shape[1]))
        for index, arrays in enumerate(self.params["layers"]):
            layer: Any = self.config.layer(index)
            weights = dataclasses.replace(self.stack.weights(arrays), is_training=True)
            run = jax.checkpoint(layer) if remat else layer
            hidden = run(weights, hidden, context, layer.mixer.plan(mask, None))[0]
        hidden = self.normalize("final_norm", hidden).reshape(*anchors.shape, self.block, -1)
        return hidden[:, :, self.first_slot :]

    def embed(self, target: Model, nodes: Nodes) -> Hidden:
        return super().embed(target, nodes) * self.config.embedding_scale

    def logits(
        self, target: Model, hidden: Hidden, count: Int[Array, " B"] | None = None
    ) -> Float[Array, "B T V"]:
        """Each slot's logits before the transition, in the head's vocabulary."""
        logits, cap = self.project(target, hidden, count), self.config.logit_cap
        logits = logits if self.logit_scale == 1 else logits * self.logit_scale
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def follow(
        self, hidden: Hidden, previous: Int[Array, "B T"], memory: Features
    ) -> tuple[Features, Features, Float[Array, "B T"] | None]:
        """What depends on the token before a slot's draft token.

        Returns:
            The transition's features and its next memory, and the logit of the confidence, which
            is the probability that the slot's draft token is accepted if the earlier ones were.
        """
        features, inputs = memory, hidden.astype(jnp.float32)
        if self.transition:
            row = ops.embed(self.params["predecessors"]["weight"], previous)
            features, memory = self.transition(self.weights(), inputs, row, memory)
            inputs = jnp.concatenate([inputs, row], -1)
        if not self.confidence_inputs:
            return features, memory, None
        arrays = self.params["confidence"]
        terms = inputs[..., : self.confidence_inputs] * arrays["weight"][0]
        return features, memory, ops.ordered_sum(terms) + arrays["bias"][0]

    def follow_text(
        self, target: Model, hidden: Float[Array, "B A L H"], previous: Int[Array, "B A L"]
    ) -> tuple[Float[Array, "B A L V"], Float[Array, "B A L"] | None]:
        """The whole logits and those of the confidence, where the previous tokens are given."""
        flat, memory = lax.collapse(hidden, 1, 3), self.fresh_memory(*previous.shape[:2])
        if self.transition and self.transition.kind == "rnn":
            steps = []
            for slot in range(previous.shape[2]):
                step, memory, confidence = self.follow(
                    hidden[:, :, slot], previous[..., slot], memory
                )
                steps.append((step, confidence))
            features, confidence = jax.tree.map(lambda *x: jnp.stack(x, 2), *steps)
        else:
            features, _, confidence = self.follow(flat, lax.collapse(previous, 1), memory)
        logits = self.logits(target, flat)
        if self.transition:
            features = features.reshape(*flat.shape[:2], -1)
            logits += self.weights().dense("successors", features, out_dtype=jnp.float32)
        confidence = None if confidence is None else confidence.reshape(previous.shape)
        return logits.reshape(*previous.shape, -1), confidence

    def fresh_memory(self, *places: int) -> Array:
        """The memory of `follow` at a block's first draft token."""
        return jnp.zeros((*places, self.transition.rank if self.transition else 0), jnp.float32)

    def _masked(self, anchors: Int[Array, "*places"], slots: int) -> Int[Array, "*places slots"]:
        """The tokens of a block for each anchor."""
        return jnp.where(jnp.arange(slots) == 0, anchors[..., None], self.mask_token)
