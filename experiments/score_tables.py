"""A scoreboard's rows as a table and as a figure."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_COLUMNS = {
    "tokens_per_pass": ("Tokens a pass", "{:.2f}"),
    "speedup": ("Speed-up (95%)", "{}"),
    "program_speedup": ("With prefill", "{}"),
    "call_speedup": ("Whole calls", "{}"),
    "cost": ("Tokens trained", "{:.0%}"),
    "exact_match": ("Exact match", "{:.1%}"),
    "perplexity": ("Perplexity", "{:.3f}"),
    "repetitive": ("Loops", "{:.1%}"),
    "distinct": ("Distinct pairs", "{:.3f}"),
    "fast_forwarded": ("Fast-forwarded a pass", "{:.2f}"),
    "stationary": ("Stationary a pass", "{:.2f}"),
    "extra_parameters": ("Extra weights", "{:,}"),
    "extra_megabytes": ("Extra MB", "{:.2f}"),
}


def markdown(title: str, names: Sequence[str], rows: Mapping[str, Mapping[str, Any]]) -> str:
    """Padded, so that it reads well in a terminal too."""
    cells = [["", *(_COLUMNS[name][0] for name in names)]] + [
        [label, *(_COLUMNS[name][1].format(row[name]) for name in names)]
        for label, row in rows.items()
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, line, widths)) for line in cells)
    return f"## {title}\n\n" + "".join(f"| {line} |\n" for line in lines)


def plot(shown: Mapping[str, Mapping[str, Mapping[str, Any]]], path: Path) -> None:
    """A panel for each table: tokens a pass, with the exact match beside each bar."""
    columns = min(2, len(shown))
    lines, longest = -(-len(shown) // columns), max(map(len, shown.values()))
    figure = Figure(figsize=(5.5 * columns, lines * (1 + 0.2 * longest)), layout="constrained")
    widest = max(row["tokens_per_pass"] for rows in shown.values() for row in rows.values())
    for number, (title, rows) in enumerate(shown.items(), 1):
        axes = figure.add_subplot(lines, columns, number, xlim=(0, 1.5 * widest))
        bars = axes.barh(list(rows), [row["tokens_per_pass"] for row in rows.values()])
        notes = [f"{r['tokens_per_pass']:.2f}, {r['exact_match']:.1%} exact" for r in rows.values()]
        axes.bar_label(bars, notes, padding=3, fontsize=9)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xlabel("Tokens a pass")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
