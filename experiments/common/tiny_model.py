"""The random checkpoint of quick runs, which compiles quickly and needs no download."""

import dataclasses
import functools
import hashlib
import re
from pathlib import Path

import filelock
import tokenizers

from specdec.contracts import ModelInfo
from specdec.io.compilation import cache_folder
from specdec.io.export import export
from specdec.io.tokenizer import Tokenizer
from specdec.models import TransformerConfig, random_transformer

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


@functools.cache
def checkpoint(prompts: Path) -> Path:
    """Its folder in the user's cache. It has a token for each word of `prompts`, and no EOS."""
    text = prompts.read_text("utf-8")
    version = hashlib.sha256(Path(__file__).read_bytes() + text.encode()).hexdigest()[:8]
    folder = cache_folder("experiments") / version / "quick-random-llama"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (folder / "config.json").exists():  # `export` writes this file last.
            model = random_transformer(_CONFIG, native=False, dtype="float32")
            info = ModelInfo(folder.name, _tokenizer(text))
            export(dataclasses.replace(model, info=info), folder)
    return folder


def _tokenizer(text: str) -> Tokenizer:
    words = ["<unk>", *dict.fromkeys(re.findall(r"\w+|[^\w\s]+", text))]
    words += [f"w{number}" for number in range(_CONFIG.vocab_size)]
    vocabulary = {word: number for number, word in enumerate(words[: _CONFIG.vocab_size])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return Tokenizer(backend, {"default": "{{ messages[-1].content }}"})
