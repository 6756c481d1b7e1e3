"""Gemma 4's assistants: narrow layers that attend to the target's KV cache, and have none."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.contracts import Model, Nodes
from specdec.errors import SpecdecError
from specdec.models.attention import Attention
from specdec.models.heads.draft_head import DraftHead
from specdec.models.layers import Hidden
from specdec.models.parameters import Parameter, ResidualStream, module
from specdec.models.sharding import MODEL, mesh_of
from specdec.models.transformer import KVCache, Transformer
from specdec.pytrees import pytree, static


@pytree
class AssistantHead(DraftHead):
    """Reads a token and the feature before it, and gives the next token's logits and a feature.

    The root's feature is the target's last state after its final norm. Every draft token stands at
    the root's position, and sees only the committed text.

    Attributes:
        clusters: Into how many the vocabulary is divided, or 0.
        kept_clusters: Only the tokens of so many, whose centroids score best, can be drafted.
        cluster_of: Each token's cluster.
    """

    kind = "assistant"

    _: dataclasses.KW_ONLY
    clusters: int = static(default=0)
    kept_clusters: int = static(default=0)
    cluster_of: Int[Array, " V"] | None = dataclasses.field(default=None, repr=False)

    def declare(self) -> Any:
        ours, theirs = self.config.width, self.target.width
        fuse, widen = ResidualStream(2 * theirs), ResidualStream(ours)
        return super().declare() | {
            "fuse": fuse.reader(ours, None),
            "widen": widen.reader(theirs, None),
            **(
                {"centroids": module(Parameter("gate", (self.clusters, ours)))}
                if self.clusters
                else {}
            ),
        }

    def target_features(self, target: Any, last: Hidden) -> Hidden:
        norm = target.weights(target.params).norm("final_norm")
        return ops.normalize(last, norm).astype(self.dtype)

    def step(
        self, target: Any, cache: KVCache, before: Hidden, nodes: Nodes
    ) -> tuple[Float[Array, "B T V"], Hidden]:
        """The logits and the features after `nodes`, given the target's `cache`."""
        weights = self.weights(nodes.count)
        hidden = weights.dense("fuse", jnp.concatenate([target.embed(nodes), before], -1))
        for i, arrays in enumerate(self.params["layers"]):
            layer: Any = self.config.layer(i)
            plan = layer.mixer.plan_after(cache.length, nodes.count > 0)
            shared = cache.layers[_source(layer.mixer, target)]
            hidden, _ = layer(self.stack.weights(arrays, nodes.count), hidden, shared, plan)
        normed = self.normalize("final_norm", hidden)
        logits = self.project(target, normed, nodes.count)
        if self.cluster_of is not None:
            scores = weights.dense("centroids", normed, out_dtype=jnp.float32)
            least = lax.top_k(scores, self.kept_clusters)[0].min(-1, keepdims=True)
            is_kept = (scores >= least)[..., self.cluster_of]
            floor = jnp.where(is_kept, logits, jnp.inf).min(-1, keepdims=True) - 1
            logits = jnp.where(is_kept, logits, floor)
        return logits, weights.dense("widen", normed)

    def check(self, target: Model) -> None:
        if not isinstance(target, Transformer):
            raise SpecdecError(
                f"An assistant reads its target's KV cache, which a {type(target).__name__} does "
                "not show. Use the Gemma 4 model as specdec.load gives it."
            )
        super().check(target)
        mesh = mesh_of(target.params) if target.is_split else None
        for i in range(self.config.layers):
            ours: Any = self.config.layer(i).mixer
            theirs: Any = target.config.layer(_source(ours, target)).mixer
            # Such a mesh copies key-value heads, in a way that depends on the number of queries.
            if mesh and ours.kv_heads % mesh.shape[MODEL] and ours.heads != theirs.heads:
                raise SpecdecError(
                    f"This assistant cannot share {ours.kv_heads} key-value heads among "
                    f"{mesh.shape[MODEL]} devices. Make the mesh's 'model' axis a divisor of that."
                )


def _source(ours: Attention, target: Transformer) -> int:
    """The target's last layer that has its own keys, and a window just if `ours` has."""
    config = target.config
    for i in reversed(range(config.layers)):
        theirs = config.layer(config.cache_owner(i)).mixer
        if isinstance(theirs, Attention) and bool(theirs.window) == bool(ours.window):
            if _cache_shape(theirs) == _cache_shape(ours):
                return config.cache_owner(i)
            break
    raise SpecdecError(
        "This assistant reads a KV cache whose key-value heads, head size and window are "
        f"{_cache_shape(ours)}, and {target.info.name} has none. Use the assistant of that model."
    )


def _cache_shape(attention: Attention) -> tuple[int, int, int | None]:
    return attention.kv_heads, attention.head_dim, attention.window
