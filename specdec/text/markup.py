"""HTML for notebooks. Functions here escape the text that they take, and pass `Html` through.

Styles are inline and colours translucent, so a page's own theme shows through, light or dark.
"""

import dataclasses
import html
from collections.abc import Iterable, Sequence

from specdec.io.escaping import for_terminal

_MONO = "font-family:monospace;"
_LINE = "1px solid rgba(128,128,128,.6)"
_GREEN, _ORANGE = "rgba(0,170,120,.32)", "rgba(240,150,0,.32)"

# The kinds of token differ by more than hue.
ACCEPTED = f"background:{_GREEN};border-bottom:2px solid rgb(0,170,120);"
OWN = f"background:{_ORANGE};"
MIXED = f"background:linear-gradient(90deg,{_GREEN},{_ORANGE});"
DROPPED = "background:rgba(128,128,128,.22);opacity:.65;"
EARLY = "outline:1px dashed rgb(0,170,120);outline-offset:-1px;"
KNOWN = "outline:1px solid rgba(128,128,128,.6);outline-offset:-1px;"

_MEANINGS = {
    KNOWN: "the text so far",
    ACCEPTED: "drafted and accepted",
    OWN: "written by the target",
    MIXED: "one character from tokens of both kinds",
    EARLY: "right, but behind a rejected token",
    DROPPED: "drafted and rejected",
}


@dataclasses.dataclass(frozen=True)
class Html:
    """Markup that is safe to show. A notebook displays it."""

    source: str = dataclasses.field(repr=False)

    def _repr_html_(self) -> str:
        # Without these classes, MathJax would typeset whatever lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.source}</div>'


@dataclasses.dataclass(frozen=True)
class Span:
    """The fewest tokens that make whole characters. `accepted` has a flag for each."""

    text: str
    tokens: Sequence[int]
    accepted: Sequence[bool]


def element(tag: str, *content: Html | str, style: str = "", title: str = "") -> Html:
    named = {"style": style, "title": title}
    attributes = "".join(f' {name}="{_escaped(value)}"' for name, value in named.items() if value)
    inside = "".join(each.source if isinstance(each, Html) else _escaped(each) for each in content)
    return Html(f"<{tag}{attributes}>{inside}</{tag}>")


def page(*blocks: Html | str) -> Html:
    """Blocks below each other."""
    style = "margin:.7em 0;overflow-x:auto;"
    return element("div", *(element("div", block, style=style) for block in blocks))


def note(text: str) -> Html:
    return element("span", text, style="font-size:90%;opacity:.8;")


def legend(*kinds: str) -> Html:
    """What these kinds of token mean, in a fixed order."""
    style = "display:inline-block;padding:0 .4em;margin:.1em .8em .1em 0;border-radius:3px;"
    shown = (kind for kind in _MEANINGS if kind in kinds)
    keys = (element("span", _MEANINGS[kind], style=style + kind) for kind in shown)
    return element("div", *keys, style="font-size:90%;")


def by_id(tokens: Sequence[int]) -> str:
    """Stands for tokens that have no text."""
    return f"⟨{' '.join(map(str, tokens))}⟩"


def kind_of(span: Span) -> str:
    return ACCEPTED if all(span.accepted) else MIXED if any(span.accepted) else OWN


def passage(spans: Iterable[Span]) -> Html:
    """Running text, coloured by where its tokens came from."""

    def mark(span: Span) -> Html:
        style = f"{kind_of(span)}border-radius:3px;margin-right:1px;padding-bottom:1px;"
        text = (span.text or by_id(span.tokens)).replace("\n", "↵\n")
        return element("span", text, style=style, title=by_id(span.tokens))

    style = f"{_MONO}white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.75;"
    return element("div", *map(mark, spans), style=style)


def columns(*panels: Html) -> Html:
    """Framed panels of equal width, side by side."""
    frame = f"flex:1;min-width:0;padding:.6em;border:{_LINE};border-radius:6px;"
    framed = (element("div", panel, style=frame) for panel in panels)
    return element("div", *framed, style="display:flex;gap:.8em;")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], sides: Sequence[str]) -> Html:
    """`sides` says whether each column keeps to the "left" or to the "right"."""

    def line(tag: str, cells: Sequence[str]) -> Html:
        styles = (f"text-align:{side};padding:.25em .7em;" for side in sides)
        pairs = zip(cells, styles, strict=True)
        return element("tr", *(element(tag, cell, style=style) for cell, style in pairs))

    body = element("tbody", *(line("td", row) for row in rows))
    head = element("thead", line("th", header))
    return element("table", head, body, style="margin:0;table-layout:auto;")


def box(label: str, kind: str, row: int, column: int) -> Html:
    """A token at a place in a `grid`, counted from 0."""
    visible = label.replace("\n", "↵").replace("\t", "⇥")
    style = f"grid-area:{row + 1}/{column + 1};margin:2px 1px;padding:0 .3em;border-radius:3px;"
    return element("div", visible if visible.strip() else "␣" * len(visible), style=style + kind)


def grid(cells: Iterable[Html]) -> Html:
    style = "display:grid;grid-auto-columns:max-content;grid-auto-rows:2em;line-height:1.65;"
    return element("div", *cells, style=f"{style}{_MONO}white-space:pre;text-align:center;")


def tree(labels: Sequence[str], kinds: Sequence[str], parents: Sequence[int]) -> Html:
    """Grows to the right from node 0, whose parent is ignored. Parents come before children."""
    below = range(1, len(labels))
    leaves = [0] * len(labels)
    for node in reversed(below):
        leaves[node] = max(leaves[node], 1)
        leaves[parents[node]] += leaves[node]
    rows, depths, free = ([0] * len(labels) for _ in range(3))
    cells = [box(labels[0], kinds[0], 0, 0)]
    for node in below:
        parent = parents[node]
        rows[node] = free[node] = free[parent]
        free[parent] += leaves[node]
        depths[node] = depths[parent] + 1
        cells.append(_branch(rows[parent], rows[node], 2 * depths[node] - 1))
        cells.append(box(labels[node], kinds[node], rows[node], 2 * depths[node]))
    return grid(cells)


def _branch(top: int, bottom: int, column: int) -> Html:
    place = f"grid-area:{top + 1}/{column + 1}/{bottom + 2};border-bottom:{_LINE};"
    straight, bent = (
        "margin:0 0 1em;min-width:1.6em;",
        f"margin:1em 0 1em .8em;border-left:{_LINE};",
    )
    return element("div", style=place + (straight if top == bottom else bent))


def _escaped(text: str) -> str:
    return html.escape(for_terminal(text))
