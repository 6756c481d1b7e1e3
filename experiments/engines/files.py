"""Finds a checkpoint's files without importing specdec, which the other engines do without."""

from pathlib import Path

from huggingface_hub import hf_hub_download


def checkpoint_file(name: str, file: str) -> Path:
    """`name` is a folder or a hub name."""
    return Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))
