"""GPT-NeoX and Pythia."""

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import ACTIVATIONS, blueprint, read_sizes
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.naming import Naming
from specdec.checkpoints.families.rope import read_rope, rope_section

_NAMING = Naming(
    prefix="gpt_neox.",
    modules={
        "embedding": "embed_in",
        "attention_norm": "layers.{}.input_layernorm",
        "qkv": "layers.{}.attention.query_key_value",
        "out": "layers.{}.attention.dense",
        "mlp_norm": "layers.{}.post_attention_layernorm",
        "up": "layers.{}.mlp.dense_h_to_4h",
        "down": "layers.{}.mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": "embed_out",
    },
    buffers=r"layers\.\d+\.attention\.(bias|masked_bias|rotary_emb\.inv_freq)",
)


def read(fields: Fields) -> Blueprint:
    bias = fields.flag("attention_bias", True)
    theta = fields.number("rotary_emb_base", fields.number("rope_theta", 1e4))
    return blueprint(
        _NAMING,
        read_sizes(fields, context=2048),
        tied_head=fields.flag("tie_word_embeddings", False),
        rope=read_rope(fields, rope_section(fields), theta, fields.number("rotary_pct", 0.25)),
        activation=fields.choice("hidden_act", ACTIVATIONS, "gelu"),
        gated=False,
        parallel=fields.flag("use_parallel_residual", True),
        layer_norm=True,
        norm_eps=fields.number("layer_norm_eps", 1e-5),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=True,
    )
