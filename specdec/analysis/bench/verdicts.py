"""A benchmark's result in plain words."""

from collections.abc import Mapping

from specdec.analysis import theory
from specdec.analysis.bench.figures import PLAIN, Figures
from specdec.display.side_by_side import explain_mismatch

_LOW_ACCEPTANCE_LENGTH = 1.15
_NOISE = 0.05
_CHEAP_ROUND = 0.2
_BLOCK_ACCEPTANCE, _HEAD_ACCEPTANCE = 0.7, 0.5
"""About the rates that the lowest published acceptance lengths on chat imply: 3 for DFlash and
DSpark, and 2 for EAGLE-3."""
_MUCH_LOWER, _ENOUGH_ROUNDS = 0.6, 20


def verdict(overall: Mapping[str, Figures]) -> list[str]:
    """A paragraph for each method, and a last one that says what to use."""
    plain = overall[PLAIN]
    others = {name: figures for name, figures in overall.items() if name != PLAIN}
    paragraphs = []
    for name, each in others.items():
        sentences = (
            _speed(name, each),
            _warmth(each),
            _limit(each),
            _head(each),
            _length(each),
            _match(each, plain),
        )
        paragraphs.append(" ".join(filter(None, sentences)))
    exact = {name: each for name, each in others.items() if each.exact and not each._faulty}
    winners = [name for name, each in exact.items() if _direction(each) > 0]
    if winners:
        best = max(winners, key=lambda name: others[name].speedup.value)
        advice = f"speculation pays here. Use {best}, at {others[best].speedup.value:.2f}x."
    elif any(_direction(each) == 0 for each in exact.values()):
        advice = "no exact method was clearly faster than plain decoding. More prompts may tell."
    else:
        advice = "no exact method was faster here. Use plain decoding."
    return [*paragraphs, f"Verdict: {advice}"]


def _direction(figures: Figures) -> int:
    speedup = figures.speedup
    low, high = speedup.low or speedup.value - _NOISE, speedup.high or speedup.value + _NOISE
    return (low > 1) - (high < 1)


def _speed(name: str, figures: Figures) -> str:
    word = {1: "faster than", 0: "not clearly different from", -1: "SLOWER than"}
    known = "its passes" if figures.draft_step is not None else "verification"
    return (
        f"{name} is {word[_direction(figures)]} plain decoding: speed-up {figures.speedup:.2f}, "
        f"or {figures.speedup_with_prefill:.2f} with prefill. At an acceptance length of "
        f"{figures.tokens_per_round:.2f}, the cost of {known} alone predicts "
        f"{figures.predicted_speedup:.2f}."
    )


def _warmth(figures: Figures) -> str:
    if (warmth := figures.warmth) is None:
        return ""
    known = {
        "a saved memory": warmth.is_preloaded,
        f"{warmth.earlier:.1f} earlier answers of this run, on average": warmth.earlier,
    }
    sources = " and ".join(filter(known.get, known)) or "nothing of earlier prompts"
    repeats = f" It had seen {warmth.repeated} of the prompts answered." * (warmth.repeated > 0)
    return f"These figures are {warmth}: it knew {sources}.{repeats}"


def _limit(figures: Figures) -> str:
    split = figures.split
    if not figures.drafted:
        return "It drafted no tokens."
    if figures.tokens_per_round < _LOW_ACCEPTANCE_LENGTH:
        return f"The limit is acceptance: {figures.accepted} of {figures.drafted} draft tokens."
    terms = {
        f"verifying {split.guesses:.1f} draft tokens": split.checking - figures.widths[0],
        "drafting" if figures.draft_step is None else "the draft model": split.drafting or 0,
        "overhead" if split.drafting is not None else "drafting, with overhead": split.rest,
    }
    term = max(terms, key=terms.__getitem__)
    if split.total - figures.widths[0] < _CHEAP_ROUND:
        return f"A round costs only {split.total:.2f} plain steps, so the limit is acceptance."
    return (
        f"A round costs {split.total:.2f} plain steps, and the limit is {term} "
        f"(+{terms[term]:.2f})."
    )


def _head(figures: Figures) -> str:
    """The first draft token is judged, since its acceptance does not depend on the length."""
    if not (figures.head and figures.acceptance_by_depth) or figures.rounds < _ENOUGH_ROUNDS:
        return ""
    usual = _BLOCK_ACCEPTANCE if figures.head == "block" else _HEAD_ACCEPTANCE
    if (first := figures.acceptance_by_depth[0]) >= _MUCH_LOWER * usual:
        return ""
    return (
        f"WARNING: only {first:.0%} of the head's first draft tokens were accepted, where heads of "
        f"its kind reach {usual:.0%} or more. Check that it was trained for this very target, for "
        "text like these prompts and for the same chat template and thinking mode, and that its "
        "taps are not off by one layer."
    )


def _length(figures: Figures) -> str:
    if figures.draft_step is None or figures.acceptance is None:
        return ""
    split = figures.split
    overhead = max(split.total - split.checking - figures.draft_step * split.guesses, 0)
    step = figures.draft_step + overhead / max(split.guesses, 1)
    widths = [width / figures.widths[0] for width in figures.widths]
    best = theory.best_length(figures.acceptance, step / figures.widths[0], widths)
    needed = theory.break_even(max(best, 1), step / figures.widths[0], widths)
    even = "no acceptance would pay" if needed is None else f"it breaks even at {needed:.0%}"
    return (
        f"With {figures.acceptance:.0%} acceptance the best fixed length is "
        f"{best or '0, which is plain decoding'}; {even}."
    )


def _match(figures: Figures, plain: Figures) -> str:
    count = f"{figures.matched} of {figures.answers} answers"
    if not figures.exact:
        accuracy = (
            f" It answered {figures.correct} of {figures.judged} correctly, and plain decoding "
            f"{plain.correct}."
        )
        return (
            f"It is LOSSY: {count} matched, and a token's mean log-probability is "
            f"{figures.logprob:.3f} against plain's {plain.logprob:.3f}."
            f"{accuracy if figures.judged else ''}"
        )
    if not figures.must_match:
        return "Its verifier is exact in distribution, so its samples differ from plain's."
    if figures.matched < figures.answers:
        return f"ONLY {count} matched. {explain_mismatch(figures.native)}"
    return f"{count} matched."
