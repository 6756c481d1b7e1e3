"""Pictures of what `probes.Probe` finds. Each function returns a matplotlib figure."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from specdec.analysis.probes import Closeness, Picture
from specdec.io.escaping import for_terminal

_LONGEST_TOKEN = 9


def lenses(curves: Mapping[str, Mapping[int, Closeness]]) -> Figure:
    """Agreement and KL by layer, for named results of `Probe.lens`."""
    return _by_layer(curves, "Layers run")


def damage(found: Mapping[int | str, Closeness]) -> Figure:
    """Agreement and KL without each part, from `Probe.damage`."""
    curves: dict[str, dict[int, Closeness]] = {}
    for part, closeness in found.items():
        layer, _, half = str(part).partition(".")
        curves.setdefault(half or "layer", {})[int(layer)] = closeness
    return _by_layer(curves, "The layer that is left out")


def picture(found: Picture, tokens: int = 14) -> Figure:
    """The first `tokens` columns of `Probe.picture`. Predictions of the real token are bold."""
    answer, rows = found.answer[:tokens], len(found.layers)
    figure = Figure(figsize=(1.6 + 0.62 * len(answer), 1 + 0.19 * rows), layout="constrained")
    axes, chances = figure.subplots(), found.chances[:, :tokens]
    image = axes.imshow(chances, "Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
    for (row, column), chance in np.ndenumerate(chances):
        token = found.guesses[row][column]
        axes.text(
            column,
            row,
            _shown(token),
            color="white" if chance > 0.55 else "black",
            weight="bold" if token == answer[column] else "normal",
            ha="center",
            va="center",
            fontsize=6.5,
            parse_math=False,
        )
    axes.set_xticks(range(len(answer)), map(_shown, answer), fontsize=7, parse_math=False)
    axes.set_yticks(range(rows), map(str, found.layers), fontsize=7)
    axes.set(xlabel="The token that came next", ylabel="Layers run")
    figure.colorbar(image, label="Probability of the top token", fraction=0.03, pad=0.01)
    return figure


def similarity(found: np.ndarray, ours: str = "one model", theirs: str = "the other") -> Figure:
    """The matrix of `Probe.similarity`, with a dot on each row's best match."""
    figure = Figure(figsize=(5.6, 4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(found, vmin=0, vmax=1, origin="lower", aspect="auto")
    axes.plot(found.argmax(1), range(len(found)), "r.", markersize=3)
    axes.set_xlabel(f"Layers of {for_terminal(theirs)}", parse_math=False)
    axes.set_ylabel(f"Layers of {for_terminal(ours)}", parse_math=False)
    figure.colorbar(image, label="CKA")
    return figure


def _by_layer(curves: Mapping[str, Mapping[int, Closeness]], meaning: str) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    agreement, kl = figure.subplots(1, 2)
    for curve in curves.values():
        agreement.plot(list(curve), [each.agreement for each in curve.values()], ".-")
        # The whole model is at 0, which a log scale lacks.
        kl.plot(
            list(curve), [each.kl if each.kl > 1e-6 else np.nan for each in curve.values()], ".-"
        )
    agreement.set(xlabel=meaning, ylabel="Same top token as the whole model", ylim=(-0.03, 1.03))
    agreement.yaxis.set_major_formatter(PercentFormatter(1))
    kl.set(
        xlabel=meaning, ylabel="KL from the whole model", yscale="log", xlim=agreement.get_xlim()
    )
    for axes in (agreement, kl):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    if len(curves) > 1:
        legend = agreement.legend(agreement.lines, map(for_terminal, curves), frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _shown(token: str) -> str:
    """In ASCII, since no font has every script."""
    return token.encode("unicode_escape").decode()[:_LONGEST_TOKEN]
