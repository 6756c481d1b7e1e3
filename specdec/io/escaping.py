"""Keeps prompts and outputs as text, wherever they are written."""

import re

# C0 and C1 controls, overrides of the writing direction, and surrogates, which cannot be encoded.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Some spreadsheets skip leading spaces, and take full-width signs for ASCII ones.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def for_terminal(text: str) -> str:
    """Spells out control characters other than newline and tab, which disarms escape sequences.

    Each character is treated alone, so a stream can be escaped piece by piece.
    """
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def for_csv(text: str) -> str:
    """Puts an apostrophe before a cell that a spreadsheet would run. It does no quoting."""
    return f"'{text}" if _FORMULA.match(text) else text
