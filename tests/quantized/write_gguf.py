"""Writes files/gguf with llama.cpp's own converter, quantizer and tokenizer.

    python -m tests.quantized.write_gguf FOLDER_WITH_convert_hf_to_gguf.py FOLDER_OF_ITS_PROGRAMS

It also needs `sentencepiece`.
"""

import io
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.checkpoints import reference_logits, write_checkpoint

FILES = Path(__file__).parent / "files" / "gguf"
TOKENS = [[3, 14, 15, 92, 65, 35, 89, 79, 32, 38, 46, 26]]
TEXTS = [
    "Hello, world! It's 12345 o'clock. I'LL say  helloWorld/path\n\n  twice.  ",
    " leading space\tand\r\nthe sea",
    "cafe\u0301 नमस्ते",
    "Grüße! Привет, мир. 你好，世界。こんにちは 안녕 مرحبا ๑๒๓ 🦙👩‍👩‍👧",
    "<s>the<|end|> sea<think>shore</s>",
]
_SMALL = dict(hidden_size=32, intermediate_size=24, num_attention_heads=4, head_dim=8)
_ORIGINAL = dict(original_max_position_embeddings=16)
_LLAMA3 = dict(rope_type="llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0)
_LONG = dict(rope_type="longrope", short_factor=[1.0, 1.3, 2.0], long_factor=[2.0, 3.0, 5.0])
_LINEAR = {
    "full_attention": dict(rope_type="linear", factor=8.0, rope_theta=1e3),
    "sliding_attention": dict(rope_type="default", rope_theta=50.0),
}
FAMILIES = {
    "llama": dict(rope_parameters=_LLAMA3 | _ORIGINAL | {"rope_theta": 100.0}),
    "mistral": dict(sliding_window=None),
    "mixtral": dict(sliding_window=None),
    "smollm3": dict(use_sliding_window=False, sliding_window=None, num_hidden_layers=4)
    | dict(no_rope_layer_interval=4),
    "qwen2": dict(num_key_value_heads=2)
    | dict(rope_parameters=dict(rope_type="yarn", factor=4.0, rope_theta=100.0) | _ORIGINAL),
    "qwen3": dict(tie_word_embeddings=True, head_dim=12),
    "qwen3_moe": dict(moe_intermediate_size=64, num_experts=3, num_experts_per_tok=2),
    "gemma3_text": dict(num_hidden_layers=6, layer_types=None, query_pre_attn_scalar=8)
    | dict(rope_parameters=_LINEAR),
    "phi3": dict(partial_rotary_factor=0.75, rope_parameters=_LONG | _ORIGINAL, **_ORIGINAL),
}
# A layer's types for attn_q, attn_k, attn_v, attn_output, ffn_gate, ffn_up and ffn_down.
TYPES = [
    "q4_k q4_k q6_k q4_0 q5_k q5_k q5_1",
    "q2_k q3_k q4_k q4_1 q5_0 q8_0 q8_0",
    "iq4_xs iq4_xs iq4_xs iq4_nl iq3_s tq2_0 q5_0",
]
PATTERNS = ("gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "tekken", "gpt-4o")
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<s>"


def convert(checkpoint, path, **options):
    import gguf
    import torch
    from conversion import get_model_class

    kind = get_model_class(json.loads((checkpoint / "config.json").read_text())["architectures"][0])
    kind.set_vocab = kind._set_vocab_none
    # Gemma's converter cuts the table to the size of this.
    vocabulary = {"model": {"vocab": [0] * 101}, "added_tokens": []}
    (checkpoint / "tokenizer.json").write_text(json.dumps(vocabulary))
    with torch.inference_mode():
        kind(checkpoint, gguf.LlamaFileType.MOSTLY_BF16, path, model_name="tiny", **options).write()


def write_models(scratch, programs):
    logits = {}
    for family, settings in FAMILIES.items():
        folder = write_checkpoint(scratch / family, family, dtype="bfloat16", **_SMALL | settings)
        logits[family] = reference_logits(folder, TOKENS)
        convert(folder, FILES / f"{family}.gguf", split_max_tensors=14 * (family == "qwen3"))
    np.savez(FILES / "logits.npz", **logits)

    sizes = dict(hidden_size=256, intermediate_size=64, num_hidden_layers=3, head_dim=32)
    folder = write_checkpoint(scratch / "types", num_attention_heads=2, **sizes)
    convert(folder, scratch / "types.gguf")
    names = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    choices = [
        word
        for layer, kinds in enumerate(TYPES)
        for name, kind in zip(names, kinds.split(), strict=True)
        for word in ("--tensor-type", f"blk.{layer}.{name}.weight={kind}")
    ]
    quantize = programs / "llama-quantize"
    run(quantize, *choices, scratch / "types.gguf", FILES / "types.gguf", "Q4_K_M")
    run(quantize, FILES / "qwen3_moe.gguf", FILES / "experts.gguf", "Q4_1")


def byte_pairs():
    import tokenizers

    # Without any cuts, so that merges cross those that each pattern makes.
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = to_bytes
    options = dict(vocab_size=400, initial_alphabet=to_bytes.alphabet(), max_token_length=5)
    backend.train_from_iterator(TEXTS[:4], tokenizers.trainers.BpeTrainer(**options))
    model = json.loads(backend.to_str())["model"]
    # No merge makes the last token.
    tokens = [*dict.fromkeys([*sorted(model["vocab"], key=model["vocab"].get), "Ġtwice"])]
    return tokens, [1] * len(tokens), {"token_merges": [" ".join(x) for x in model["merges"]]}


def sentence_pieces():
    import sentencepiece

    model = io.BytesIO()
    options = dict(model_type="bpe", vocab_size=360, byte_fallback=True, bos_id=-1, eos_id=-1)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:2]), model_writer=model, minloglevel=2, **options
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(pieces))
    types = [6 if pieces.is_byte(i) else 2 if pieces.is_unknown(i) else 1 for i in ids]
    scores = [*map(pieces.get_score, ids), *[0.0] * 5]
    return [*map(pieces.id_to_piece, ids)], types, {"token_scores": scores}


def write_vocabulary(path, vocabulary, title="tiny", **fields):
    import gguf

    tokens, types, rest = vocabulary
    writer = gguf.GGUFWriter(path, "llama")
    fields |= rest | dict(name=title, bos_token_id=len(tokens), eos_token_id=len(tokens) + 1)
    fields["token_list"] = [*tokens, "<s>", "</s>", "<|end|>", "<think>", "<|endoftext|>"]
    fields |= dict(token_types=[*types, 3, 3, 3, 4, 3], chat_template=TEMPLATE)
    for name, value in fields.items():
        getattr(writer, f"add_{name}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def vocabularies(folder):
    """Writes a file without weights for each kind of tokenizer, from the stored tokens."""
    pairs, pieces = json.loads((FILES / "vocabularies.json").read_text("utf-8"))
    kinds = {pre: (pairs, dict(tokenizer_model="gpt2", tokenizer_pre=pre)) for pre in PATTERNS}
    own = {"llama": {}, "gemma": dict(add_space_prefix=False), "phi": dict(title="Phi 3 phi3")}
    kinds |= {name: (pieces, dict(tokenizer_model="llama") | more) for name, more in own.items()}
    for name, (vocabulary, fields) in kinds.items():
        write_vocabulary(folder / f"{name}.gguf", vocabulary, **fields)
    return {name: folder / f"{name}.gguf" for name in kinds}


def write_tokenizers(scratch, programs):
    (FILES / "vocabularies.json").write_text(json.dumps([byte_pairs(), sentence_pieces()]))
    command = programs / "llama-tokenize", "--ids", "--log-disable", "--no-escape", "--stdin", "-m"
    ids = {
        name: [json.loads(run(*command, path, input=text.encode())) for text in TEXTS]
        for name, path in vocabularies(scratch).items()
    }
    (FILES / "ids.json").write_text(json.dumps(ids))


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


if __name__ == "__main__":
    sys.path[:0] = sys.argv[1], f"{sys.argv[1]}/gguf-py"
    shutil.rmtree(FILES, ignore_errors=True)
    FILES.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        write_tokenizers(Path(temporary), Path(sys.argv[2]))
        write_models(Path(temporary), Path(sys.argv[2]))
