"""Reads prompts, or the documents of a corpus, from text, JSON and CSV files."""

from specdec.io.prompts.documents import read_documents
from specdec.io.prompts.records import PromptRecord, read_prompts

__all__ = ["PromptRecord", "read_documents", "read_prompts"]
