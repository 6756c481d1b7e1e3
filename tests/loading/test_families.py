"""Every family and config variant against transformers."""

import json
import re

import jax
import numpy as np
import pytest

from specdec import ops
from specdec.checkpoints.families import FAMILIES, MULTIMODAL, read_blueprint
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.loading import load
from specdec.errors import SpecdecError
from tests import checkpoints
from tests.checkpoints import edit_json, reference_logits, write_checkpoint
from tests.models.passes import TOKENS, full_pass

LLAMA = {"model_type": "llama"} | checkpoints.SETTINGS["llama"]
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}

# The family, settings for transformers 5, and fields that then rewrite its config.json.
VARIANTS = {family: (family, {}, None) for family in [*FAMILIES, *MULTIMODAL]} | {
    "llama, biases and a tied head": (
        "llama",
        dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True, num_key_value_heads=6),
        dict(rope_theta=300, rope_scaling=LLAMA3),
    ),
    "qwen2, a window and yarn": (
        "qwen2",
        dict(use_sliding_window=True, sliding_window=5, max_window_layers=1),
        dict(rope_theta=100.0, rope_scaling=YARN),
    ),
    "qwen3_moe, a dense layer and a window": (
        "qwen3_moe",
        dict(mlp_only_layers=[0], norm_topk_prob=False, use_sliding_window=True, sliding_window=5),
        None,
    ),
    "gemma3, the older layout": (
        "gemma3_text",
        dict(num_hidden_layers=3, layer_types=None, final_logit_softcapping=4.0),
        dict(
            sliding_window_pattern=3, rope_theta=900, rope_local_base_freq=20, rope_scaling=LINEAR
        ),
    ),
    "qwen3.5, biases and a tied head": (
        "qwen3_5_text",
        dict(attention_bias=True, tie_word_embeddings=True, linear_conv_kernel_dim=2),
        dict(full_attention_interval=2, rope_theta=300, partial_rotary_factor=0.5),
    ),
    "gpt2, other scales": (
        "gpt2",
        dict(
            scale_attn_weights=False,
            scale_attn_by_inverse_layer_idx=True,
            activation_function="relu",
            n_inner=19,
            tie_word_embeddings=False,
        ),
        None,
    ),
    "gpt_neox, sequential": (
        "gpt_neox",
        dict(use_parallel_residual=False, attention_bias=False),
        dict(rotary_pct=0.7, rotary_emb_base=50),
    ),
    "mamba, other biases and sizes": (
        "mamba",
        dict(use_bias=True, use_conv_bias=False, conv_kernel=2, expand=3, time_step_rank=7),
        dict(fused_add_norm=True, rms_norm=True, ssm_cfg={}, d_model=35),
    ),
    "jamba, without experts": (
        "jamba",
        dict(num_experts=1, mamba_proj_bias=True, attn_layer_offset=0, tie_word_embeddings=True),
        dict(sliding_window=None, num_logits_to_keep=1),
    ),
}


def assert_matches_reference(name_or_folder, tokens=TOKENS, atol=5e-5):
    expected = reference_logits(name_or_folder, tokens)
    for native in {False, ops.native_available()}:
        logits = full_pass(load(name_or_folder, native=native), tokens)
        assert logits.dtype == np.float32
        np.testing.assert_allclose(logits, expected, atol=atol, err_msg=f"{native=}")


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    family, settings, older_fields = VARIANTS[variant]
    write_checkpoint(tmp_path, family, **settings)
    if older_fields:
        edit_json(tmp_path / "config.json", drop=("rope_parameters", "layer_types"), **older_fields)
    assert_matches_reference(tmp_path)


@pytest.mark.hub
def test_real_pythia_matches_transformers():
    tokens = load("EleutherAI/pythia-70m").info.tokenizer.encode(
        "Speculation pays when guesses are"
    )
    # Its logits are near 1,000, where float32 is coarse.
    assert_matches_reference("EleutherAI/pythia-70m", np.array([tokens]), atol=0.05)


@pytest.mark.parametrize("layout", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("key", ["type", "rope_type"])
@pytest.mark.parametrize(
    "scaling",
    [
        LINEAR,
        LLAMA3,
        LLAMA3 | {"factor": 32.0},
        YARN,
        YARN | {"attn_factor": 0.9, "extrapolation_factor": 1, "mscale": 0.7},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        YARN | {"factor": None},
        LINEAR | {"original_max_position_embeddings": 16, "low_freq_factor": 1.0},
        YARN | {"truncate": False, "beta_fast": 2, "beta_slow": 0.1, "attention_factor": 1.5},
    ],
)
def test_rope_scaling_matches_transformers(scaling, key, layout):
    from transformers.models.llama import modeling_llama

    section = {key if name == "rope_type" else name: value for name, value in scaling.items()}
    theta = {"rope_theta": 300.0}
    fields = {layout: section | theta} if layout == "rope_parameters" else {layout: section} | theta
    config = LLAMA | {"head_dim": 32} | fields
    rope = read_blueprint(config).config.rope
    expected = modeling_llama.LlamaRotaryEmbedding(modeling_llama.LlamaConfig.from_dict(config))
    np.testing.assert_allclose(rope.frequencies(32), expected.inv_freq, rtol=1e-5)
    assert rope.amplitude == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize("family", FAMILIES)
def test_omitted_fields_get_the_defaults_of_transformers(family):
    import transformers

    full = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    needed = "model_type vocab_size hidden_size intermediate_size num_hidden_layers "
    needed += "num_attention_heads n_embd n_head n_layer"
    short = {name: full[name] for name in needed.split() if name in full}
    assert read_blueprint(short) == read_blueprint(full)


def test_phi4_has_the_published_number_of_weights():
    sizes = dict(vocab_size=100_352, hidden_size=5120, intermediate_size=17_920)
    sizes |= dict(num_hidden_layers=40, num_attention_heads=40, num_key_value_heads=10)
    recipes = jax.tree.leaves(read_blueprint({"model_type": "phi3"} | sizes).recipes())
    assert sum(recipe.parameter.size for recipe in recipes) == 14_659_507_200


def test_harmless_metadata_is_accepted():
    metadata = {
        "is_llama_config": True,
        "rope_interleaved": False,
        "sliding_window": None,
        "transformers.js_config": {"dtype": "q4"},
        "pretraining_tp": 2,
        "attention_dropout": 0.1,
        "_attn_implementation_autoset": True,
        "layer_types": ["full_attention"] * 2,
        "max_window_layers": 2,
        "original_max_position_embeddings": 64,
        "hidden_activation": "silu",
        "hidden_act": "silu",
        "residual_multiplier": 1.0,
        "qkv_bias": True,
        "position_embedding_type": "rope",
        "rope_scaling": {"rope_type": "default", "factor": 1.0},
    }
    assert read_blueprint(LLAMA | metadata) == read_blueprint(LLAMA)
    for window in ({"sliding_window": 64}, {"sliding_window": 8, "use_sliding_window": False}):
        assert read_blueprint(LLAMA | window) == read_blueprint(LLAMA)


@pytest.mark.parametrize("name", ["Jamba", "Phi3"])
def test_a_config_may_name_the_code_that_transformers_took_in(name):
    family = name.lower()
    config = {"model_type": family} | checkpoints.SETTINGS[family]
    named = {"auto_map": {"AutoModelForCausalLM": f"modeling_{family}.{name}ForCausalLM"}}
    assert read_blueprint(config | named) == read_blueprint(config)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "bert"}, "'bert' is not supported.*llama.*gpt_neox"),
        ({"model_type": ["llama"]}, "not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "another tool.*'hqq'.*int8"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal"),
        ({"is_causal": False}, "not a causal"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "own code"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"residual_multiplier": 0.2}, "residual_multiplier"),
        ({"partial_rotary_factor": 0.4}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "spiral", "factor": 2}}, "type must be .*yarn, not 'spiral'"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": YARN | {"scaling_beta": 0.7}}, "scaling_beta"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "a list of 5 numbers"),
        ({"attention_multiplier": 1.0}, "attention_multiplier"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "rope_theta"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor"),
        ({"rope_scaling": "linear"}, "must be an object"),
        ({"hidden_act": "mish"}, "silu.*not 'mish'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "36"}, "hidden_size must be a whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "6 attention heads cannot share 4"),
        ({"head_dim": 7}, "even number"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"model_type": "gemma2", "layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(fields, message):
    with pytest.raises(SpecdecError, match=message):
        read_blueprint(LLAMA | fields)


# These steer training, or choose among implementations of the same arithmetic.
INERT = r"""_.* .*token_id .*drop.* use_cache initializer_range .*loss.* summary_.* pretraining_tp
output_router_logits router_jitter_noise reorder_and_upcast_attn is_decoder time_step_.*
use_(mambapy|associative_scan|mamba_kernels) moe_intermediate_size"""


@pytest.mark.parametrize("family", FAMILIES)
def test_every_field_that_transformers_has_is_read_refused_or_inert(family):
    import transformers

    config = transformers.AutoConfig.for_model(family).to_dict()
    asked = set(transformers.PreTrainedConfig().to_dict())

    class Watched(Fields):
        def get(self, name, default=None):
            asked.add(name)
            return super().get(name, default)

        def ignore(self, *names):
            asked.update(names)

    FAMILIES[family](Watched(config))
    for name in config.keys() - asked:
        if not re.fullmatch("|".join(INERT.split()), name):
            assert not config[name], f"Switching {name} off would go unnoticed."
            with pytest.raises(SpecdecError, match=name):
                read_blueprint(config | {name: True})
