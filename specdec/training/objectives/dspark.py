"""A DSpark head for a frozen model, and DFlash as its special case."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.checkpoints.export import describe
from specdec.checkpoints.heads.block import LONGEST_BLOCK, save_block_head, spread_taps
from specdec.errors import set_integer, set_number
from specdec.models import Rope, Transformer, TransformerConfig
from specdec.models.heads.block import BlockHead
from specdec.models.heads.block_layers import block_stack
from specdec.models.heads.draft_head import TargetSpec
from specdec.models.heads.transitions import MARKOV_TYPES, Transition
from specdec.ops.reductions import first_argmax
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static
from specdec.training.batches import Batch, Row
from specdec.training.examples import Example
from specdec.training.losses import cross_entropy, total_variation
from specdec.training.objective import HeadTraining, Metrics, Params, check_choice
from specdec.training.objectives.vocabulary import (
    checked_ids,
    commonest,
    output_matrix,
    with_output_of,
)
from specdec.training.recording import checked_taps
from specdec.training.scratch import fresh_parameters

_TAPS = _MOST_LAYERS = 5
_PAST_THE_END = -1


@pytree
class DSpark(HeadTraining):
    """Predicts the block of tokens after an anchor, from the model's hidden states before it.

    The loss mixes cross-entropy on the text with the L1 distance from the model's distribution. The
    confidence head learns each slot's acceptance probability. Use answers that the model wrote. The
    head is saved in the layout of speculators, which `drafters.load` opens.

    Attributes:
        block: The slots of a block.
        layers: The head's depth. By default a seventh of the model's, up to 5.
        taps: The hidden states that it reads. By default up to 5, spread over the model's depth.
        rank: Of the Markov bias. 0 leaves it out.
        markov: Its type: "vanilla", "gated" or "rnn".
        confidence: Whether there is a confidence head.
        anchor_predicts: If not, the anchor's slot is unused, as in DFlash.
        mask_token: Fills the slots after the anchor. By default, the vocabulary's last token.
        anchors: The blocks of each row, at random places of its answers.
        decay: Draft token `k`, from 0, has the weight `exp(-k / decay)`.
        token_weight: The cross-entropy's share of the loss.
        token_ids: The tokens that it may draft. By default, all. See `with_vocabulary`.
    """

    block: int = static(default=7)
    layers: int | None = static(default=None)
    taps: tuple[int, ...] | None = static(default=None)
    rank: int = static(default=256)
    markov: str = static(default="vanilla")
    confidence: bool = static(default=True)
    anchor_predicts: bool = static(default=True)
    mask_token: int | None = static(default=None)
    anchors: int = static(default=32)
    decay: float = 4.0
    token_weight: float = 0.1
    token_ids: Any = dataclasses.field(default=None, repr=False)

    @classmethod
    def dflash(cls, model: Transformer, **options: Any) -> "DSpark":
        """DFlash: blocks of 16, cross-entropy alone, and neither of DSpark's two heads."""
        plain = {"rank": 0, "confidence": False, "anchor_predicts": False, "token_weight": 1.0}
        settings: Any = {"block": 16, "decay": 7.0} | plain | options
        return cls(model, **settings)

    def __post_init__(self) -> None:
        super().__post_init__()
        depth, last_token = self.model.config.layers, self.model.vocab_size - 1
        spread = sorted({min(max(tap, 1), depth) for tap in spread_taps(_TAPS, depth)})
        layers = min(max(round(depth / 7), 1), _MOST_LAYERS)
        for name, default in {"taps": spread, "layers": layers, "mask_token": last_token}.items():
            if getattr(self, name) is None:
                vars(self)[name] = default
        vars(self)["taps"] = checked_taps(self.taps or (), self.model)
        check_choice("markov", self.markov, MARKOV_TYPES)
        check_choice("confidence", self.confidence, (False, True))
        check_choice("anchor_predicts", self.anchor_predicts, (False, True))
        set_integer(self, "block", 2, LONGEST_BLOCK)
        set_integer(self, "layers", 1, 64)
        set_integer(self, "rank", 0, 4096)
        set_integer(self, "mask_token", 0, last_token)
        set_integer(self, "anchors", 1)
        set_number(self, "decay", 0.1)
        set_number(self, "token_weight", 0, 1)
        vars(self)["token_ids"] = checked_ids(self.token_ids, self.model)

    def with_vocabulary(self, examples: Sequence[Example], size: int = 32_000) -> "DSpark":
        """This objective, for a head that drafts only the answers' `size` commonest tokens."""
        return dataclasses.replace(self, token_ids=commonest(examples, self.model, size))

    @property
    def terms(self) -> Mapping[str, int]:
        """An anchor has, for each draft token, the node that predicts it, and then the tokens."""
        return {"blocks": 2 * self._length}

    def lay_out(self, row: Row, example: Example, rng: np.random.Generator) -> None:
        nodes, padding = (
            row.add_answer(example.prompt, example.answer),
            [_PAST_THE_END] * self.block,
        )
        columns = [
            [*values, *padding][ahead : ahead + len(nodes)]
            for values in (nodes, example.answer)
            for ahead in range(self._length)
        ]
        row.mark("blocks", nodes, *columns)

    def heads(self, params: Params) -> BlockHead:
        model: Any = self.model.config
        shared = ("vocab_size", "width", "heads", "kv_heads", "head_dim", "mlp_width")
        sizes = {name: getattr(model, name) for name in (*shared, "max_context", "norm_eps")}
        rope = Rope(model.rope.theta) if model.rope else Rope()
        settings: Any = {"layers": self.layers, "rope": rope, "head_norms": True}
        config = TransformerConfig(**sizes, **settings)
        settings = {name: getattr(self, name) for name in ("taps", "block", "mask_token")}
        if self.token_ids is not None:
            settings |= {"token_ids": self.token_ids, "output_size": len(self.token_ids)}
            table = {"weight": output_matrix(self.model, self.token_ids)}
            params = params and params | {"head": table}
        return BlockHead(
            params,
            dataclasses.replace(config, stack=block_stack(config)),
            target=TargetSpec(model.width, name=self.model.info.name),
            anchor_predicts=self.anchor_predicts,
            transition=Transition(self.markov, self.rank) if self.rank else None,
            confidence_inputs=self.confidence * (model.width + self.rank),
            **settings,
        )

    def init(self, seed: int) -> Params:
        # The frozen output matrix expects the scale of the model's own final norm.
        scale = {"weight": self.model.params["final_norm"]["weight"]}
        declared = self.heads(None).declare()
        declared.pop("head", None)
        return fresh_parameters(declared, seed) | {"final_norm": scale}

    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        model = lax.stop_gradient(self.model)
        head = dataclasses.replace(self.heads(params), dtype=batch.dtype)
        nodes, tokens, shares = self._draw_blocks(batch, key)
        *taps, last = batch.taps(model, (*head.taps, model.config.layers))
        context = head.context(taps)
        hidden = head.predict_at(
            model, context, batch.tokens, batch.sight, nodes[..., 0], batch.remat
        )
        student, confidence = head.follow_text(model, hidden, pick(batch.tokens, nodes))
        teacher = with_output_of(model, self.token_ids).logits(pick(last, lax.collapse(nodes, 1)))
        teacher = teacher.reshape(student.shape)
        is_draftable: Any = True
        if self.token_ids is not None:
            rows = (
                jnp.full(model.vocab_size, -1).at[self.token_ids].set(jnp.arange(head.output_size))
            )
            tokens = jnp.where(tokens < 0, tokens, rows[tokens])
            is_draftable = tokens >= 0

        weights = (nodes != _PAST_THE_END) * jnp.exp(-jnp.arange(self._length) / self.decay)
        weights *= (shares / jnp.maximum(weights.sum(-1), 1))[..., None]
        rejection = total_variation(teacher, student)
        terms = {
            "cross_entropy": cross_entropy(student, jnp.maximum(tokens, 0)),
            "distance": 2 * rejection,
        }
        # Of a token that the head cannot draft, only its confidence has something to learn.
        terms = {name: term * is_draftable for name, term in terms.items()}
        loss = self.token_weight * terms["cross_entropy"]
        loss += (1 - self.token_weight) * terms["distance"]
        if confidence is not None:
            acceptance = lax.stop_gradient(1 - rejection) * is_draftable
            terms["confidence"] = optax.sigmoid_binary_cross_entropy(confidence, acceptance)
            loss += terms["confidence"]
        metrics = {name: (x * weights).sum() for name, x in {"loss": loss, **terms}.items()}
        accepted = jnp.cumprod(first_argmax(student) == tokens, -1).sum(-1)
        return metrics | {"acceptance_length": ((1 + accepted) * shares).sum()}

    def save(self, result: Any, folder: Path) -> None:
        save_block_head(result, describe(self.model).get("architectures", []), folder)

    @property
    def _length(self) -> int:
        return self.block - (not self.anchor_predicts)

    def _draw_blocks(
        self, batch: Batch, key: Array
    ) -> tuple[Int[Array, "B A L"], Int[Array, "B A L"], Float[Array, "B A"]]:
        """Some of each row's marks, which share the weight of them all."""
        marks = batch.marks["blocks"]
        is_real = marks.weights > 0
        draws = is_real + jax.random.uniform(key, is_real.shape)
        chosen = lax.top_k(draws, min(self.anchors, is_real.shape[1]))[1]
        is_real = pick(is_real, chosen)
        share = marks.weights.sum(1) / jnp.maximum(is_real.sum(1), 1)
        nodes, tokens = jnp.split(pick(marks.targets, chosen), 2, -1)
        return nodes, tokens, is_real * share[:, None]
