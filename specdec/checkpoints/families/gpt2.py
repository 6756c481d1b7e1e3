"""GPT-2."""

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import ACTIVATIONS, MOST_LAYERS
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.naming import Naming, TransformerBlueprint
from specdec.models import TransformerConfig

_NAMING = Naming(
    prefix="transformer.",
    modules={
        "embedding": "wte",
        "positions": "wpe",
        "attention_norm": "h.{}.ln_1",
        "qkv": "h.{}.attn.c_attn",
        "out": "h.{}.attn.c_proj",
        "mlp_norm": "h.{}.ln_2",
        "up": "h.{}.mlp.c_fc",
        "down": "h.{}.mlp.c_proj",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    buffers=r"h\.\d+\.attn\.(bias|masked_bias)",
    inputs_first=True,
    stacked_qkv=True,
)


def read(fields: Fields) -> Blueprint:
    width, heads = fields.size("n_embd"), fields.size("n_head")
    config = TransformerConfig(
        vocab_size=fields.size("vocab_size", 50_257),
        width=width,
        layers=fields.size("n_layer", high=MOST_LAYERS),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp_width=fields.size("n_inner", 4 * width),
        max_context=fields.size("n_positions", 1024),
        tied_head=fields.flag("tie_word_embeddings", True),
        rope=None,
        attention_scale=None if fields.flag("scale_attn_weights", True) else 1.0,
        scale_by_depth=fields.flag("scale_attn_by_inverse_layer_idx", False),
        activation=fields.choice("activation_function", ACTIVATIONS, "gelu_new"),
        gated=False,
        layer_norm=True,
        norm_eps=fields.number("layer_norm_epsilon", 1e-5),
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )
    return TransformerBlueprint(config, _NAMING)
