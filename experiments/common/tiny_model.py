"""The random checkpoints of quick runs, which compile quickly and need no download."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import filelock
import tokenizers

from specdec.checkpoints.export import export
from specdec.contracts import ModelInfo
from specdec.models import Transformer, TransformerConfig, random_transformer
from specdec.storage.compilation import cache_folder
from specdec.text.tokenizer import Tokenizer

_CONFIG = TransformerConfig(
    vocab_size=128,
    width=64,
    layers=2,
    heads=2,
    kv_heads=1,
    head_dim=32,
    mlp_width=128,
    max_context=512,
    tied_head=False,
)
_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@functools.cache
def checkpoint(prompts: Path) -> Path:
    """Its folder in the user's cache. It has a token for each word of `prompts`, and no EOS."""
    text = prompts.read_text("utf-8")
    return stored(
        "quick-random-llama", text, lambda to: export(_model(_CONFIG, word_tokenizer(text)), to)
    )


def byte_checkpoint() -> Path:
    """The folder of `byte_model` in the user's cache."""
    return stored("quick-random-bytes", "", lambda to: export(byte_model(), to))


def byte_model() -> Transformer:
    """A model with a token for each byte, so that it can write JSON, and with turns that end."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|turn|>", "<|end|>"])
    config = dataclasses.replace(_CONFIG, vocab_size=backend.get_vocab_size(), layers=1)
    return _model(config, Tokenizer(backend, {"default": _TEMPLATE}, {"eos_token": "<|end|>"}))


def _model(config: TransformerConfig, tokenizer: Tokenizer) -> Transformer:
    model = random_transformer(config, native=False, dtype="float32")
    return dataclasses.replace(model, info=ModelInfo(tokenizer=tokenizer))


def stored(name: str, text: str, write: Callable[[Path], object]) -> Path:
    """A folder in the user's cache, which is written once for each `text`."""
    version = hashlib.sha256(Path(__file__).read_bytes() + text.encode()).hexdigest()[:8]
    folder = cache_folder("experiments") / version / name
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (folder / "config.json").exists():  # `export` writes this file last.
            write(folder)
    return folder


def word_tokenizer(text: str) -> Tokenizer:
    words = ["<unk>", *dict.fromkeys(re.findall(r"\w+|[^\w\s]+", text))]
    words += [f"w{number}" for number in range(_CONFIG.vocab_size)]
    vocabulary = {word: number for number, word in enumerate(words[: _CONFIG.vocab_size])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return Tokenizer(backend, {"default": "{{ messages[-1].content }}"})
