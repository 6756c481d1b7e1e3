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


def judged(result: Result, references: Sequence[str], judges_cut: bool) -> dict[str, int]:
    """For an answer with references: whether a limit cut it off, it was judged, and was right."""
    is_cut = result.finish_reason not in ("eos", "stop")
    is_judged = judges_cut or not is_cut
    is_right = is_judged and any(is_correct(result.text, each) for each in references)
    counts = {"cut": int(is_cut), "judged": int(is_judged), "correct": int(is_right)}
    return counts if references else {}


def digest(references: Sequence[Sequence[str]]) -> str:
    return hashlib.sha256(json.dumps(references).encode()).hexdigest()[:16]
