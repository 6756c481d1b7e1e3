"""T5 (Raffel et al., arXiv 1910.10683), with version 1.1 and Flan-T5."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from specdec.checkpoints.blueprint import Blueprint, Recipe
from specdec.checkpoints.families.common import ACTIVATIONS, MOST_LAYERS
from specdec.checkpoints.families.encoder_decoder import EncoderDecoderBlueprint
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.naming import Naming, TransformerBlueprint
from specdec.models.cross_attention import CrossAttention, EncoderAttention, RelativeAttention
from specdec.models.encoder import T5, RelativeConfig
from specdec.models.feed_forward import Mlp
from specdec.models.layers import Layer

_CONTEXT = 2048
"""Relative positions set no limit. This is the longest source that Flan-T5 was trained on."""
_MLPS = {name: (kind, False) for name, kind in ACTIVATIONS.items()}
_MLPS |= {f"gated-{name}": (kind, True) for name, kind in ACTIVATIONS.items()}
_MLPS["gated-gelu"] = ("gelu_tanh", True)


def read(fields: Fields) -> Blueprint:
    width, size = fields.size("d_model", 512), fields.size("vocab_size", 32_128)
    heads, head_dim = fields.size("num_heads", 8), fields.size("d_kv", 64)
    depth = fields.size("num_layers", 6, high=MOST_LAYERS)
    buckets = fields.size("relative_attention_num_buckets", 32, low=4)
    reach = fields.size("relative_attention_max_distance", 128, low=buckets // 2 + 1, high=2**16)
    mlp = Mlp(fields.size("d_ff", 2048), *fields.choice("feed_forward_proj", _MLPS, "relu"))
    is_tied = fields.flag("tie_word_embeddings", True)
    # The first T5 scales what goes into its tied output matrix. The final norm can do that.
    output_scale = width**-0.5 if fields.flag("scale_decoder_outputs", is_tied) else 1.0
    fields.ignore("is_encoder_decoder")
    config = functools.partial(
        RelativeConfig,
        vocab_size=size,
        width=width,
        max_context=max(_CONTEXT, fields.size("n_positions", _CONTEXT)),
        rope=None,
        norm_eps=fields.number("layer_norm_epsilon", 1e-6),
    )
    # Scores are not divided by the square root of the head's size.
    sizes = heads, heads, head_dim, 1.0
    encoder = config(
        layers=depth, tied_head=True, stack=(Layer(EncoderAttention(*sizes, reach=reach), mlp),)
    )
    decoder = config(
        layers=2 * fields.size("num_decoder_layers", depth, high=MOST_LAYERS),
        tied_head=is_tied,
        stack=(
            Layer(RelativeAttention(*sizes, reach=reach), None),
            Layer(CrossAttention(heads, head_dim, 1.0), mlp),
        ),
    )
    start = fields.size("decoder_start_token_id", 0, low=0, high=size - 1)
    return EncoderDecoderBlueprint(
        TransformerBlueprint(encoder, _naming("encoder", mlp.gated, buckets, 1.0)),
        TransformerBlueprint(decoder, _naming("decoder", mlp.gated, buckets, output_scale)),
        functools.partial(T5, start=start),
        table_copies=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    )


def _naming(stack: str, gated: bool, buckets: int, output_scale: float) -> Naming:
    own, cross = f"{stack}.block.{{}}.layer.0", f"{stack}.block.{{}}.layer.1"
    mlp = f"{stack}.block.{{}}.layer.{1 if stack == 'encoder' else 2}"
    ups = ("wi_0", "wi_1") if gated else ("wi",)
    modules = {
        "embedding": "shared",
        # All layers use the first one's table.
        "position_bias": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        "attention_norm": f"{own}.layer_norm",
        "qkv": " ".join(f"{own}.SelfAttention.{part}" for part in "qkv"),
        "out": f"{own}.SelfAttention.o",
        "cross_norm": f"{cross}.layer_norm",
        "cross_q": f"{cross}.EncDecAttention.q",
        "cross_kv": f"{cross}.EncDecAttention.k {cross}.EncDecAttention.v",
        "cross_out": f"{cross}.EncDecAttention.o",
        "mlp_norm": f"{mlp}.layer_norm",
        "up": " ".join(f"{mlp}.DenseReluDense.{up}" for up in ups),
        "down": f"{mlp}.DenseReluDense.wo",
        "final_norm": f"{stack}.final_layer_norm",
        "head": "lm_head",
    }
    converters: dict[str, Callable[[Recipe], Recipe]] = {
        "position_bias.weight": functools.partial(_by_offset, buckets, stack == "encoder"),
        "final_norm.weight": lambda recipe: dataclasses.replace(
            recipe, combine=lambda scale: scale.astype(np.float32) * output_scale
        ),
    }
    unused = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
    return Naming("", modules, buffers=unused, converters=converters)


def _by_offset(buckets: int, is_two_sided: bool, recipe: Recipe) -> Recipe:
    """Spreads a table by bucket into one by offset."""
    heads, offsets = recipe.parameter.shape
    chosen = offset_buckets(buckets, offsets // 2, is_two_sided)
    sources = dict.fromkeys(recipe.sources, (buckets, heads))
    return Recipe(recipe.parameter, sources, lambda table: table[chosen].T.copy())


def offset_buckets(buckets: int, reach: int, is_two_sided: bool) -> np.ndarray:
    """The bucket of each key from `reach` before the query to `reach` after it.

    Half of a side's buckets hold one distance each, and the others grow geometrically.
    """
    offsets = np.arange(-reach, reach + 1)
    side = buckets // 2 if is_two_sided else buckets
    distances, near = np.abs(offsets), side // 2
    share = np.log(np.maximum(distances, near) / near) / math.log(reach / near)
    # A distance at a bucket's very edge belongs to it, however the logarithms round.
    far = near + (share * (side - near) + 1e-9).astype(int)
    bucket = np.where(distances < near, distances, np.minimum(far, side - 1))
    return np.where(offsets <= 0, bucket, side + bucket if is_two_sided else 0)
