"""Gemma 4's assistants."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from specdec.checkpoints.blueprint import Tensors
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gemma4 import GEMMA4, read_settings
from specdec.checkpoints.families.gemma4_attention import read_attentions
from specdec.checkpoints.heads.blueprint import HeadBlueprint, HeadFormat, read_integers
from specdec.checkpoints.heads.configs import refuse_unknown
from specdec.errors import SpecdecError
from specdec.models import TransformerConfig
from specdec.models.attention import SharedAttention
from specdec.models.compound import Scaled
from specdec.models.feed_forward import Mlp
from specdec.models.heads import AssistantHead
from specdec.models.heads.draft_head import TargetSpec
from specdec.models.layers import Layer

_UNIFIED = "gemma4_unified_assistant"
_NAMING = dataclasses.replace(
    GEMMA4,
    modules={
        **GEMMA4.modules,
        "fuse": "pre_projection",
        "widen": "post_projection",
        "centroids": "masked_embedding.centroids",
    },
)


@dataclasses.dataclass(frozen=True)
class _Blueprint(HeadBlueprint):
    def adapt(self, tensors: Tensors) -> tuple[HeadBlueprint, Tensors]:
        # Its table is only an output matrix. Tokens come in through the target's embedding.
        found = dict(tensors)
        if table := found.pop("model.embed_tokens.weight", None):
            found.setdefault("lm_head.weight", table)
        if "lm_head.weight" not in found:
            raise SpecdecError("It lacks 'model.embed_tokens.weight'. Use a complete copy.")
        head: Any = self.head
        ordering = found.pop("masked_embedding.token_ordering", None)
        if not head.clusters:
            found.pop("masked_embedding.centroids.weight", None)
            return super().adapt(found)
        size, ids = self.vocab_size, read_integers(ordering, self.vocab_size)
        if ids is None or size % head.clusters or not np.array_equal(np.sort(ids), range(size)):
            raise SpecdecError(
                f"Its 'masked_embedding.token_ordering' does not put each token into one of "
                f"{head.clusters:,} equal clusters. Use a complete copy."
            )
        adapted, tensors = super().adapt(found)
        cluster_of = jnp.asarray(np.argsort(ids) // (size // head.clusters), jnp.int32)
        return adapted.with_head(cluster_of=cluster_of), tensors


def _recognises(config: dict[str, Any]) -> bool:
    return config.get("model_type") in ("gemma4_assistant", _UNIFIED)


def _read(fields: Fields, target_layers: int | None) -> HeadBlueprint:
    if target_layers is None:
        raise SpecdecError("An assistant needs a Gemma 4 target as specdec.load gives it.")
    text = fields.section("text_config")
    if fields.get("model_type") == _UNIFIED:
        text.fill(sliding_window=1024)
    settings = read_settings(text)
    mlp = Scaled(Mlp(settings["mlp_width"], settings["activation"]))
    # Which of the target's layers each one reads is settled when it meets the target.
    mixers = (SharedAttention(**vars(own), source=0) for own in read_attentions(text, settings))
    clusters = fields.size("num_centroids", 2048)
    kept = fields.size("centroid_intermediate_top_k", 32)
    is_ordered = fields.flag("use_ordered_embeddings", False) and kept < clusters
    head = AssistantHead(
        {},
        TransformerConfig(**settings, stack=tuple(Layer(mixer, mlp) for mixer in mixers)),
        taps=(target_layers,),
        target=TargetSpec(fields.size("backbone_hidden_size", 1536)),
        output_size=settings["vocab_size"],
        clusters=clusters * is_ordered,
        kept_clusters=kept * is_ordered,
    )
    for name in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
        if text.get(name):
            raise text.unsupported(name, "0 or false")
    text.ignore("num_kv_shared_layers", "vocab_size_per_layer_input")  # It owns no keys or inputs.
    refuse_unknown(text, fields)
    return _Blueprint(head, _NAMING)


FORMAT = HeadFormat("a Gemma 4 assistant", _recognises, _read)
