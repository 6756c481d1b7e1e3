"""Judges answers against the references in a prompt file."""

import hashlib
import json
import re
from collections.abc import Sequence

from specdec.results import Result

_NUMERIC = re.compile(r"####|^\s*-?\$?[\d,]*\.?\d+\s*$")
_QUERY = re.compile(r"\s*select\b.*\bfrom\b", re.IGNORECASE | re.DOTALL)


def is_correct(text: str, reference: str) -> bool:
    """The reference picks the rule: a final number, an SQL query, or else the whole text."""
    from specdec.analysis.quality import same_number, same_sql  # It imports the trainer.

    if _NUMERIC.search(reference) and same_number(reference, reference):
        return same_number(text, reference)
    if _QUERY.match(reference):
        return same_sql(text, reference)
    return _plain(text) == _plain(reference)


def _plain(text: str) -> list[str]:
    return text.strip().removesuffix(".").casefold().split()


def judged(
    results: Sequence[Result], references: Sequence[Sequence[str]], judges_cut: bool
) -> dict[str, int]:
    """Of the answers with references: how many a limit cut off, were judged, and were right."""
    pairs = [(result, own) for result, own in zip(results, references, strict=True) if own]
    whole = [pair for pair in pairs if pair[0].finish_reason in ("eos", "stop")]
    verdicts = [
        any(is_correct(result.text, each) for each in own)
        for result, own in (pairs if judges_cut else whole)
    ]
    counts = {"cut": len(pairs) - len(whole), "judged": len(verdicts), "correct": sum(verdicts)}
    return counts if pairs else {}


def digest(references: Sequence[Sequence[str]]) -> str:
    return hashlib.sha256(json.dumps(references).encode()).hexdigest()[:16]
