"""The random checkpoints of quick runs, which compile quickly and need no download."""

import dataclasses
import hashlib
import inspect
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import filelock
import tokenizers

from specdec.checkpoints.export import export
from specdec.contracts import ModelInfo
from specdec.models import Transformer, TransformerConfig, random_transformer
from specdec.storage.store import cache_folder
from specdec.text.tokenizer import Tokenizer

PROMPTS, SOURCES = (
    Path(__file__).resolve().parents[2] / "configs" / f"quick_{name}.jsonl"
    for name in ("prompts", "sources")
)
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


def stored(name: str, write: Callable[[Path], None]) -> Path:
    """A folder in the user's cache. It is written anew when its code or its texts change."""
    files = Path(__file__), Path(inspect.getfile(write)), PROMPTS, SOURCES
    version = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:8]
    folder = cache_folder("experiments") / version / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            shutil.rmtree(unfinished := folder.with_suffix(".part"), ignore_errors=True)
            unfinished.mkdir()
            write(unfinished)
            unfinished.rename(folder)
    return folder


def write_words(folder: Path) -> None:
    """A model with a token for each word of the quick prompts, and no EOS."""
    export(random_model(word_tokenizer(PROMPTS)), folder)


def write_bytes(folder: Path) -> None:
    """A model with a token for each byte, so that it can write JSON, and with turns that end."""
    export(random_model(byte_tokenizer(_TEMPLATE), layers=1), folder)


def random_model(tokenizer: Tokenizer, **changes: Any) -> Transformer:
    config = dataclasses.replace(_CONFIG, vocab_size=len(tokenizer.vocabulary), **changes)
    model = random_transformer(config, native=False, dtype="float32")
    return dataclasses.replace(model, info=ModelInfo(tokenizer=tokenizer))


def word_tokenizer(file: Path) -> Tokenizer:
    words = ["<unk>", *dict.fromkeys(re.findall(r"\w+|[^\w\s]+", file.read_text("utf-8")))]
    words += [f"w{number}" for number in range(_CONFIG.vocab_size)]
    vocabulary = {word: number for number, word in enumerate(words[: _CONFIG.vocab_size])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return Tokenizer(backend, {"default": "{{ messages[-1].content }}"})


def byte_tokenizer(template: str, words: Iterable[str] = (), tags: Sequence[str] = ()) -> Tokenizer:
    """Text is read as bytes and `tags`. The `words`, spelled in bytes, can only be written."""
    names = dict.fromkeys([*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *words])
    vocabulary = {name: number for number, name in enumerate(names)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|turn|>", "<|end|>"])
    backend.add_tokens(list(tags))
    return Tokenizer(backend, {"default": template}, {"eos_token": "<|end|>"})
