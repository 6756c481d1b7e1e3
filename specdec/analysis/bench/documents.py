"""A benchmark as one HTML page, and as LaTeX tables."""

import base64
import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from specdec.analysis.bench import tables
from specdec.analysis.bench.answers import Answer
from specdec.analysis.bench.figures import PLAIN
from specdec.analysis.bench.report import Report, Sweep, named, overview
from specdec.text import markup
from specdec.text.markup import Html, element

_ANSWERS_SHOWN = 10
_HEAD = """<!DOCTYPE html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<style>
body{font:15px/1.5 system-ui,sans-serif;max-width:74em;margin:2em auto;padding:0 1em}
table{border-collapse:collapse;font-variant-numeric:tabular-nums;border-bottom:1px solid #888}
th{border-bottom:1px solid #888}tbody tr:nth-child(even){background:#f4f4f4}
img{width:35em;max-width:100%;vertical-align:top;margin:0 1em 1em 0}
summary{cursor:pointer;white-space:nowrap;overflow:hidden;text-overflow:ellipsis}
</style>"""
_COMMANDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "`": "asciigrave"}
_COMMANDS |= {"<": "less", ">": "greater", "|": "bar"}
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {sign: f"\\text{name}{{}}" for sign, name in _COMMANDS.items()}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # After a row's end, they would be its arguments.
    | {'"': '\\texttt{"}'}
)
_NOT_IN_LATEX = re.compile("[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")


def html(parts: Sequence[tuple[Report | Sweep, Mapping[str, bytes]]]) -> str:
    """A page that needs no other file, of each part with its SVG figures."""
    blocks: list[Html] = []
    for shown, figures in parts:
        blocks += [element("h2" if blocks else "h1", shown.heading), shown._page()]
        blocks += (_image(name, svg) for name, svg in figures.items())
        if isinstance(shown, Report):
            rows = [(name, each.description) for name, each in shown.overall.items()]
            blocks.append(markup.page(markup.table(["method", "is"], rows, ["left"] * 2)))
            blocks += _answers(shown.answers)
    title = element("title", parts[0][0].heading)
    return f"{_HEAD}{title.source}{element('body', *blocks).source}</html>\n"


def _image(name: str, svg: bytes) -> Html:
    return Html(
        f'<img alt="{name}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
    )


def _answers(answers: Sequence[Answer]) -> Iterator[Html]:
    if not answers:
        return
    yield element("h3", "Answers")
    yield markup.note(f"Up to {_ANSWERS_SHOWN} of each category. results.jsonl has them all.")
    yield markup.legend(*{markup.kind_of(span) for each in answers for span in each.spans})
    counts: collections.Counter[str] = collections.Counter()
    # Each prompt's answers follow each other, and plain decoding's comes first.
    starts = [index for index, each in enumerate(answers) if each.method == PLAIN]
    for start, end in itertools.pairwise([*starts, len(answers)]):
        first = answers[start]
        counts[first.category] += 1
        if counts[first.category] <= _ANSWERS_SHOWN:
            label = " ".join(filter(None, [first.category, first.id]))
            label += f", turn {first.turn}" * (first.turn > 1)
            summary = element("summary", element("b", label), " ", first.prompt[:200])
            prompt = element("div", first.prompt, style="white-space:pre-wrap;font-style:italic;")
            body = markup.page(prompt, *map(_answer, answers[start:end]))
            yield Html(f"<details{' open' * (not start)}>{summary.source}{body.source}</details>")


def _answer(answer: Answer) -> Html:
    facts = f" {sum(answer.from_drafter)} of {len(answer.tokens)} tokens drafted. Finish: "
    facts += f"{answer.finish_reason}." + " It differs from plain's." * (not answer.matched)
    title = element("b", answer.method), markup.note(facts)
    return element("div", *title, markup.passage(answer.spans))


def latex(reports: Sequence[Report]) -> str:
    """The main table, and one of acceptance lengths for each report that has categories."""
    shown = [_table(overview(reports), f"{Sweep(reports).caption} {tables.READING}")]
    for report in (each for each in reports if each.categories):
        names = [name for name in report.overall if name != PLAIN]
        groups = [*report.categories.items(), ("all rounds", report.overall)]
        rows = [[key, *(f"{x[name].acceptance_length:.2f}" for name in names)] for key, x in groups]
        rows += [["mean of categories", *(f"{report.mean_of_categories(x):.2f}" for x in names)]]
        caption = f"Acceptance length, with 95% intervals. {report.caption}"
        shown.append(
            _table(
                tables.table(["category", *(named(x, report.overall[x]) for x in names)], rows),
                caption,
            )
        )
    return "% Needs \\usepackage{booktabs,graphicx}.\n" + "\n".join(shown)


def _table(grid: tables.Table, caption: str) -> str:
    header, rows, sides = tables.cells(grid)

    def cell(text: str, side: str) -> str:
        """Among figures, a dash is that of an interval."""
        return _for_latex(text).replace("-", "--" if side == "right" else "-")

    titles = " & ".join(map(_for_latex, header)) + r" \\"
    body = (" & ".join(map(cell, row, sides)) + r" \\" for row in rows)
    lines = (
        r"\begin{table}\centering",
        rf"\caption{{{_for_latex(caption)}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join(side[0] for side in sides)}}}",
        *(r"\toprule", titles, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    )
    return "\n".join(lines) + "\n"


def _for_latex(text: str) -> str:
    """pdfLaTeX stops at a character that its fonts lack, so those are spelled out."""
    spelled = _NOT_IN_LATEX.sub(lambda found: ascii(found[0])[1:-1], text)
    return re.sub("-(?=-)", "-{}", spelled.translate(_LATEX))
