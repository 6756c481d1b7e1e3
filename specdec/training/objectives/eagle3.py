"""An EAGLE-3 head for a frozen model, by training-time test (Li et al., arXiv 2503.01840).

Step `j` is the head's `j + 1`-th pass of a round, run for every possible root at once. Its entry at
a node reads that node's true token and the feature that step `j - 1` gave at the parent. So all
steps at a node predict the same token, from a root that lies `j` tokens back.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from specdec.checkpoints.export import describe
from specdec.checkpoints.heads import eagle3 as layout
from specdec.checkpoints.heads.speculators import default_taps
from specdec.errors import SpecdecError, set_integer, set_number
from specdec.models import Rope, Transformer, TransformerConfig
from specdec.models.heads import Eagle3Head
from specdec.models.heads.draft_head import TargetSpec
from specdec.models.heads.eagle3 import with_paired_input
from specdec.models.layers import Hidden
from specdec.ops.platforms import precision_for
from specdec.ops.reductions import first_argmax
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static
from specdec.training.batches import Batch
from specdec.training.examples import Example
from specdec.training.losses import DIVERGENCES
from specdec.training.objective import HeadTraining, Metrics, Params, check_choice
from specdec.training.objectives.vocabulary import (
    checked_ids,
    commonest,
    output_matrix,
    with_output_of,
)
from specdec.training.recording import checked_taps
from specdec.training.scratch import fresh_parameters

_HIDDEN = -1e30  # Finite, since a row's first token sees nothing.
_TABLES = ("embedding", "head")
"""They stay frozen."""
_KeysAndValues = Float[Array, "B T Hkv 2 D"]
_Carry = tuple[Hidden, Array, Array]


@pytree
class Eagle3(HeadTraining):
    """Learns the target's next-token distribution at each depth of a draft, from its own features.

    The head is one Llama layer of the target's sizes. Its embedding and its output matrix are the
    target's, and stay frozen. Open the trained folder with `drafters.load`.

    Attributes:
        taps: The target's states that it reads. By default, those after 2, L // 2 and L - 3 layers.
        depth: The steps of training-time test, which is the longest draft that it learns.
        decay: Each step counts this much of the one before it.
        divergence: "forward_kl", "reverse_kl" or "total_variation".
        normalized: Adds the norms of EAGLE-3.1, on each tap and on the head's own features.
        token_ids: The tokens that it may draft. By default, all. See `with_vocabulary`.
        start: A head in float32 to train further. It sets `taps` and the norms, and without
            `token_ids` it keeps its vocabulary and its output matrix.
        is_own_text: The answers are the model's own greedy ones. That spares computing its logits
            over the whole vocabulary.
    """

    taps: tuple[int, ...] = static(default=())
    depth: int = static(default=7)
    decay: float = 0.8
    divergence: str = static(default="forward_kl")
    normalized: bool = static(default=True)
    token_ids: Any = dataclasses.field(default=None, repr=False)
    start: Eagle3Head | None = dataclasses.field(default=None, repr=False)
    is_own_text: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start is not None:
            _check_start(self.start, self.model)
            object.__setattr__(self, "taps", self.start.taps)
        layers = self.model.config.layers
        default = [min(max(tap, 0), layers) for tap in default_taps(layers)]
        object.__setattr__(self, "taps", checked_taps(self.taps or default, self.model))
        set_integer(self, "depth", 1, 64)
        set_number(self, "decay", 1e-6, 1)
        check_choice("divergence", self.divergence, tuple(DIVERGENCES))
        check_choice("normalized", self.normalized, (False, True))
        check_choice("is_own_text", self.is_own_text, (False, True))
        object.__setattr__(self, "token_ids", checked_ids(self.token_ids, self.model))

    def with_vocabulary(self, examples: Sequence[Example], size: int = 32_000) -> "Eagle3":
        """This objective, for a head that drafts only the answers' `size` commonest tokens."""
        return dataclasses.replace(self, token_ids=commonest(examples, self.model, size))

    def heads(self, params: Params) -> Eagle3Head:
        config, name = self.model.config, self.model.info.name
        spec, norms = TargetSpec(config.width, config.layers, name), bool(self.normalized)
        head = self.start or Eagle3Head(
            {},
            with_paired_input(_llama_layer(config)),
            taps=self.taps,
            target=spec,
            tap_norms=norms,
            norm_output=norms,
        )
        tables = {name: head.params[name] for name in _TABLES if name in head.params}
        head = dataclasses.replace(head, params=params and params | tables, target=spec)
        if params is None or (head.output_size and self.token_ids is None):
            return head
        table = output_matrix(self.model, self.token_ids)
        params = head.params | {"head": {"weight": table}}
        return dataclasses.replace(
            head, params=params, output_size=table.shape[1], token_ids=self.token_ids
        )

    def init(self, seed: int) -> Params:
        if self.start is not None:
            return {name: x for name, x in self.start.params.items() if name not in _TABLES}
        # The frozen output matrix expects the scale of the target's own final norm.
        scale = {"weight": self.model.params["final_norm"]["weight"]}
        head = self.heads(None)
        params = fresh_parameters(head.declare(), seed)
        # A token reaches the features only through attention. With its group's keys for queries,
        # one head of each group attends to that token from the first step on.
        qkv, config = params["layers"][0]["qkv"], head.config
        groups = qkv["weight"].reshape(2 * config.width, config.kv_heads, -1, config.head_dim)
        qkv["weight"] = lax.collapse(groups.at[:, :, 0].set(groups[:, :, -2]), 1)
        return params | {"final_norm": scale}

    def save(self, result: Any, folder: Path) -> None:
        layout.save(result, self.depth, describe(self.model).get("architectures", []), folder)

    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        model, marks = lax.stop_gradient(self.model), batch.marks["answer"]
        *taps, last = batch.taps(model, (*self.taps, model.config.layers))
        head = self.heads(params)
        tokens = jnp.arange(model.vocab_size) if head.token_ids is None else head.token_ids
        if self.is_own_text:
            teacher = with_output_of(model, head.token_ids).logits(marks.read(last))
            best = marks.targets[..., 0]
        else:
            teacher = model.logits(marks.read(last))
            best = first_argmax(teacher)
            teacher = teacher if head.token_ids is None else teacher[..., tokens]
        # Where the target's best token cannot be drafted, there is nothing to learn.
        is_draftable = tokens[first_argmax(teacher)] == best

        @jax.checkpoint  # Otherwise the backward pass would keep every step's logits.
        def judge(features: Hidden, counts: Bool[Array, "B R"]) -> tuple[Array, Array]:
            student = dataclasses.replace(head, dtype=batch.dtype).logits(model, features)
            losses = DIVERGENCES[self.divergence](teacher, student)
            agrees = tokens[first_argmax(student)] == best
            return marks.mean(jnp.where(counts, losses, 0)), marks.mean(counts & agrees)

        steps, holds = self.unrolled(head, batch, tuple(taps))
        losses, agreements = lax.map(lambda step: judge(*step), (steps, holds & is_draftable))
        weights = self.decay ** jnp.arange(self.depth)
        return {
            "loss": (weights * losses).sum() / weights.sum(),
            "agreement": agreements[0],
            "last_agreement": agreements[-1],
        }

    def unrolled(
        self, head: Eagle3Head, batch: Batch, taps: tuple[Hidden, ...]
    ) -> tuple[Float[Array, "depth B R H"], Bool[Array, "depth B R"]]:
        """The head's features at each step and marked node, and which of them hold.

        Step `j` holds where the `j` nodes before are marked too. A prompt gives only its entries.
        """
        head, sight = dataclasses.replace(head, dtype=batch.dtype), batch.sight
        layer: Any = head.config.layer(0)
        weights = dataclasses.replace(
            head.stack.weights(head.params["layers"][0]), is_training=True
        )
        embedded = head.embed(lax.stop_gradient(self.model), batch.nodes(sight))
        angles = layer.mixer.rope.angles(sight.positions - head.skipped, layer.mixer.head_dim)

        def project(embedded: Hidden, before: Hidden, angles: Any) -> tuple[Array, Hidden]:
            qkv, residual = layer.mixer.project(weights, jnp.concatenate([embedded, before], -1))
            return _rotated(qkv, angles), residual

        before = pick(head.target_features(taps, None), jnp.asarray(batch.parents))
        committed = project(embedded, before, angles)[0][..., -2:, :]

        marks = batch.marks["answer"]
        embedded, before, angles, seen, positions, parents = jax.tree.map(
            marks.read, (embedded, before, angles, sight.mask, sight.positions, batch.parents)
        )
        is_above = (parents[..., None] == marks.nodes[:, None]) & (marks.weights > 0)[:, None]
        above = is_above.argmax(-1)

        def step(carry: _Carry, j: Array) -> tuple[_Carry, tuple[Hidden, Array]]:
            before, drafted, holds = carry
            qkv, residual = project(embedded, before, angles)
            # `drafted[k]` is the entry that step `k` made on the way to each node.
            drafted = jax.vmap(pick, (0, None))(drafted, above).at[j].set(qkv[..., -2:, :])
            # The committed entries are those up to the root, `j` tokens back.
            sees = seen & (sight.positions[:, None] <= positions[..., None] - j)
            sees &= sight.positions[:, None] >= head.skipped
            is_drafted = (jnp.arange(self.depth) > 0) & (jnp.arange(self.depth) <= j)
            queries = qkv[..., :-2, :] * layer.mixer.scale
            hidden = weights.add(
                "out", _attend(queries, committed, sees, drafted, is_drafted), residual
            )
            features = head.own_features(layer.feed_forward(weights, hidden, hidden))
            below = pick(features, above), drafted, pick(holds, above) & is_above.any(-1)
            return below, (features, holds)

        drafted = jnp.zeros((self.depth, *marks.read(committed).shape), committed.dtype)
        run = jax.checkpoint(step) if batch.remat else step
        return lax.scan(run, (before, drafted, positions > 0), jnp.arange(self.depth))[1]


def _check_start(head: Any, model: Transformer) -> None:
    """Refuses what the loss cannot run, or the layout that it is saved in cannot hold."""
    if not isinstance(head, Eagle3Head):
        kind = getattr(head, "kind", type(head).__name__)
        raise SpecdecError(f"Training can start only from an EAGLE-3 head, not from {kind!r:.40}.")
    head.check(model)
    config = head.config
    unusual = {
        "several layers": config.layers != 1,
        "another width than its target": config.width != model.config.width,
        "a sliding window": any(config.windows or ()),
        "scaled rope": config.rope is None or config.rope != Rope(config.rope.theta),
        "another activation than silu": config.activation != "silu",
        "scaled or unnormalized logits": head.logit_scale != 1 or not head.norm_logits,
        "weights that are not float32": any(
            getattr(x, "dtype", None) != jnp.float32 for x in jax.tree.leaves(head.params)
        ),
    }
    for what in filter(unusual.get, unusual):
        raise SpecdecError(f"Training cannot start from a head with {what}. Train a new one.")


def _llama_layer(config: TransformerConfig) -> TransformerConfig:
    """A layer of the target's sizes. Llama's configs need a width that the heads divide."""
    heads = max(n for n in range(1, config.heads + 1) if config.width % n == 0)
    return TransformerConfig(
        vocab_size=config.vocab_size,
        width=config.width,
        layers=1,
        heads=heads,
        kv_heads=math.gcd(heads, config.kv_heads),
        head_dim=config.head_dim,
        mlp_width=config.mlp_width,
        max_context=config.max_context,
        rope=Rope(config.rope.theta) if config.rope else Rope(),
        norm_eps=config.norm_eps,
    )


def _rotated(qkv: Float[Array, "B T Hkv G+2 D"], angles: tuple[Array, Array]) -> Array:
    cos, sin = (table[:, :, None, None] for table in angles)
    low, high = jnp.split(qkv[..., :-1, :], 2, -1)
    turned = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)
    return jnp.concatenate([turned.astype(qkv.dtype), qkv[..., -1:, :]], -2)


def _attend(
    queries: Float[Array, "B R Hkv G D"],
    committed: _KeysAndValues,
    sees: Bool[Array, "B R T"],
    drafted: Float[Array, "depth B R Hkv 2 D"],
    is_drafted: Bool[Array, " depth"],
) -> Float[Array, "B R Hq*D"]:
    """One softmax over the committed entries and each node's own few drafted ones.

    `ops.attention` would need a mask over all steps' tokens, which costs `depth` times as much.
    """
    dtype = queries.dtype
    einsum = functools.partial(
        jnp.einsum, precision=precision_for(dtype), preferred_element_type=jnp.float32
    )
    old = einsum("bthgd,bchd->bthgc", queries, committed[..., 0, :])
    new = (queries[None] * drafted[..., :1, :]).sum(-1, dtype=jnp.float32)
    scores = [
        jnp.where(sees[:, :, None, None], old, _HIDDEN),
        jnp.where(is_drafted, jnp.moveaxis(new, 0, -1), _HIDDEN),
    ]
    shares = jax.nn.softmax(jnp.concatenate(scores, -1)).astype(dtype)
    old, new = jnp.split(shares, [sees.shape[-1]], -1)
    mixed = einsum("bthgc,bchd->bthgd", old, committed[..., 1, :])
    mixed += (jnp.moveaxis(new, -1, 0)[..., None] * drafted[..., 1:, :]).sum(0)
    return lax.collapse(mixed, 2).astype(dtype)
