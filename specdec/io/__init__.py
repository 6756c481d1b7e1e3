"""Checkpoints, tokenizers and prompt files."""
