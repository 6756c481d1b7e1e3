"""Whisper, and its distilled versions."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from specdec.checkpoints.blueprint import Blueprint, Recipe, explained
from specdec.checkpoints.families.common import ACTIVATIONS, MOST_LAYERS
from specdec.checkpoints.families.encoder_decoder import EncoderDecoderBlueprint
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.naming import Naming, TransformerBlueprint
from specdec.checkpoints.hub import CONFIG, GENERATION_CONFIG
from specdec.contracts import ModelInfo
from specdec.errors import SpecdecError, check_integer
from specdec.io.files import read_json
from specdec.models import TransformerConfig
from specdec.models.attention import Attention
from specdec.models.cross_attention import CrossAttention, EncoderAttention
from specdec.models.feed_forward import Mlp
from specdec.models.layers import Layer
from specdec.models.parameters import Parameter, module
from specdec.models.whisper import KERNEL, Whisper, WhisperTokens

# Fine-tuned checkpoints often give their language by name.
_LANGUAGES = """af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir,
be belarusian, bg bulgarian, bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, cs czech,
cy welsh, da danish, de german, el greek, en english, es spanish, et estonian, eu basque,
fa persian, fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa, haw hawaiian,
he hebrew, hi hindi, hr croatian, ht haitian creole, hu hungarian, hy armenian, id indonesian,
is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh, km khmer, kn kannada,
ko korean, la latin, lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy,
mi maori, mk macedonian, ml malayalam, mn mongolian, mr marathi, ms malay, mt maltese, my myanmar,
ne nepali, nl dutch, nn nynorsk, no norwegian, oc occitan, pa punjabi, pl polish, ps pashto,
pt portuguese, ro romanian, ru russian, sa sanskrit, sd sindhi, si sinhala, sk slovak, sl slovenian,
sn shona, so somali, sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil,
te telugu, tg tajik, th thai, tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu,
uz uzbek, vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese"""
LANGUAGE_CODES = {
    name: code for code, name in (entry.split(maxsplit=1) for entry in _LANGUAGES.split(","))
}


def read(fields: Fields) -> Blueprint:
    width, positions = fields.size("d_model", 384), fields.size("max_source_positions", 1500, low=2)
    activation = fields.choice("activation_function", ACTIVATIONS, "gelu")
    fields.ignore("is_encoder_decoder", "alignment_heads")
    config = functools.partial(
        TransformerConfig,
        vocab_size=fields.size("vocab_size", 51_865),
        width=width,
        rope=None,
        layer_norm=True,
        norm_eps=1e-5,
    )

    def parts(stack: str, kind: type[Attention]) -> tuple[int, Attention, Mlp]:
        heads = fields.size(f"{stack}_attention_heads", 6, high=width)
        size = width // heads
        return (
            fields.size(f"{stack}_layers", 4, high=MOST_LAYERS),
            kind(heads, heads, size, size**-0.5, qkv_bias=True, out_bias=True),
            Mlp(fields.size(f"{stack}_ffn_dim", 1536), activation, gated=False, bias=True),
        )

    depth, own, mlp = parts("encoder", EncoderAttention)
    encoder = config(layers=depth, max_context=positions, tied_head=True, stack=(Layer(own, mlp),))
    depth, own, mlp = parts("decoder", Attention)
    cross = CrossAttention(own.heads, own.head_dim, own.scale, True, positions)
    decoder = config(
        layers=2 * depth,
        max_context=fields.size("max_target_positions", 448),
        tied_head=fields.flag("tie_word_embeddings", True),
        stack=(Layer(own, None), Layer(cross, mlp)),
    )
    inputs = {"conv1": fields.size("num_mel_bins", 80), "conv2": width}
    stem = {
        name: module(Parameter("gate", (width, KERNEL * channels)), bias=True)
        for name, channels in inputs.items()
    }
    return EncoderDecoderBlueprint(
        TransformerBlueprint(encoder, _naming("encoder")),
        TransformerBlueprint(decoder, _naming("decoder")),
        _make,
        stem,
    )


def _naming(stack: str) -> Naming:
    layer = f"{stack}.layers.{{}}"
    modules = {
        "conv1": "encoder.conv1",
        "conv2": "encoder.conv2",
        "embedding": "decoder.embed_tokens",
        "positions": f"{stack}.embed_positions",
        "attention_norm": f"{layer}.self_attn_layer_norm",
        "qkv": " ".join(f"{layer}.self_attn.{part}_proj" for part in "qkv"),
        "out": f"{layer}.self_attn.out_proj",
        "cross_norm": f"{layer}.encoder_attn_layer_norm",
        "cross_q": f"{layer}.encoder_attn.q_proj",
        "cross_kv": f"{layer}.encoder_attn.k_proj {layer}.encoder_attn.v_proj",
        "cross_out": f"{layer}.encoder_attn.out_proj",
        "mlp_norm": f"{layer}.final_layer_norm",
        "up": f"{layer}.fc1",
        "down": f"{layer}.fc2",
        "final_norm": f"{stack}.layer_norm",
        "head": "proj_out",
    }
    converters = {
        "conv1.weight": _as_matrix,
        "conv2.weight": _as_matrix,
        "qkv.bias": _without_key_bias,
        "cross_kv.bias": _without_key_bias,
    }
    return Naming("model.", modules, converters=converters)


def _as_matrix(recipe: Recipe) -> Recipe:
    """A convolution is a product with neighbouring frames, laid side by side."""
    outputs, inputs = recipe.parameter.shape
    sources = dict.fromkeys(recipe.sources, (outputs, inputs // KERNEL, KERNEL))
    return Recipe(recipe.parameter, sources, lambda kernel: kernel.swapaxes(1, 2))


def _without_key_bias(recipe: Recipe) -> Recipe:
    """The keys, which come just before the values, have no bias."""
    sources = {name: shape for name, shape in recipe.sources.items() if ".k_proj." not in name}

    def combine(*parts: np.ndarray) -> np.ndarray:
        return recipe.combine(*parts[:-1], np.zeros_like(parts[-1]), parts[-1])

    return Recipe(recipe.parameter, sources, combine)


def _make(info: ModelInfo, **parts: Any) -> Whisper:
    folder = Path(str(info.folder))
    # Checkpoints from before generation_config.json have its settings in config.json.
    settings = read_json(folder / GENERATION_CONFIG) or read_json(folder / CONFIG)
    with explained(f"Cannot use the generation settings of {info.name}."):
        tokens = _read_tokens(Fields(settings), parts["model"].vocab_size)
        tokens.prompt()
    return Whisper(info=info, tokens=tokens, **parts)


def _read_tokens(fields: Fields, vocab_size: int) -> WhisperTokens:
    def ids(name: str, kind: type[list] | type[dict]) -> Any:
        found = fields.get(name, kind())
        if not isinstance(found, kind):
            raise fields.unsupported(name, "an object of ids" if kind is dict else "a list of ids")
        for token in found.values() if isinstance(found, dict) else found:
            check_integer(f"An id in {name}", token, 0, vocab_size - 1)
        return found

    def token(name: str) -> int:
        return fields.size(name, low=0, high=vocab_size - 1)

    languages = {name.strip("<|>"): index for name, index in ids("lang_to_id", dict).items()}
    tasks, forced = ids("task_to_id", dict), fields.get("forced_decoder_ids", [])
    if not isinstance(forced, list) or not all(isinstance(x, list) and x for x in forced):
        raise fields.unsupported("forced_decoder_ids", "a list of positions and ids")
    forced = [entry[-1] for entry in forced]
    if not fields.get("no_timestamps_token_id") and forced:
        raise SpecdecError(
            "They force tokens, but do not name the languages and tasks. Copy the "
            "generation_config.json of the Whisper model that this one was tuned from."
        )
    tokens = WhisperTokens(
        start=token("decoder_start_token_id"),
        end=token("eos_token_id"),
        languages=tuple(languages.items()),
        tasks=tuple(tasks.items()),
        suppressed=tuple(ids("suppress_tokens", list)),
        suppressed_first=tuple(ids("begin_suppress_tokens", list)),
    )
    language, task = fields.get("language"), fields.get("task")
    if language is None and task is None:  # The older way to choose them.
        language = next((name for name in languages if languages[name] in forced), None)
        task = next((name for name in tasks if tasks[name] in forced), None)
    if language is not None:
        language = str(language).strip("<|>").lower()
    return dataclasses.replace(
        tokens,
        no_timestamps=fields.get("no_timestamps_token_id") and token("no_timestamps_token_id"),
        language=LANGUAGE_CODES.get(language, language),
        task=str(task or tokens.task),
    )
