"""A benchmark's result in plain words."""

from specdec.analysis import theory
from specdec.analysis.bench.report import PLAIN, Figures, Report

_FEW_TOKENS_A_ROUND = 1.15
_NOISE = 0.05
_CHEAP_ROUND = 0.2


def verdict(report: Report) -> list[str]:
    """A paragraph for each method, and a last one that says what to use."""
    plain = report.overall[PLAIN]
    others = {name: figures for name, figures in report.overall.items() if name != PLAIN}
    paragraphs = [
        " ".join(
            filter(None, (_speed(name, each), _limit(each), _length(each), _match(each, plain)))
        )
        for name, each in others.items()
    ]
    winners = [name for name, each in others.items() if each.exact and _direction(each) > 0]
    if winners:
        best = max(winners, key=lambda name: others[name].speedup.value)
        advice = f"speculation pays here. Use {best}, at {others[best].speedup.value:.2f}x."
    elif any(each.exact and _direction(each) == 0 for each in others.values()):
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
    known = "its passes" if figures.split.drafting is not None else "checking"
    return (
        f"{name} is {word[_direction(figures)]} plain decoding: speed-up {figures.speedup:.2f}, "
        f"or {figures.speedup_with_prefill:.2f} with prefill. At {figures.tokens_per_round:.2f} "
        f"tokens a round, the cost of {known} alone predicts {figures.predicted_speedup:.2f}."
    )


def _limit(figures: Figures) -> str:
    split = figures.split
    if not figures.drafted:
        return "It made no guesses."
    if figures.tokens_per_round < _FEW_TOKENS_A_ROUND:
        return f"The limit is acceptance: {figures.accepted} of {figures.drafted} guesses held."
    terms = {
        f"checking {split.guesses:.1f} guesses": split.checking - figures.widths[0],
        "the draft model": split.drafting or 0,
        "overhead" if split.drafting is not None else "drafting, with overhead": split.rest,
    }
    term = max(terms, key=terms.__getitem__)
    if split.total - figures.widths[0] < _CHEAP_ROUND:
        return f"A round costs only {split.total:.2f} plain steps, so the limit is acceptance."
    return (
        f"A round costs {split.total:.2f} plain steps, and the limit is {term} "
        f"(+{terms[term]:.2f})."
    )


def _length(figures: Figures) -> str:
    if figures.draft_step is None or figures.acceptance is None:
        return ""
    step = figures.draft_step + max(figures.split.rest, 0) / max(figures.split.guesses, 1)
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
        return (
            f"It is LOSSY: {count} matched, and a token's mean log-probability is "
            f"{figures.logprob:.3f} against plain's {plain.logprob:.3f}."
        )
    if not figures.must_match:
        return "Its verifier is exact in distribution, so its samples differ from plain's."
    if figures.matched < figures.answers:
        return (
            f"ONLY {count} matched. Outside the native CPU kernels, rounding at near ties does "
            "that: check with dtype=float32."
        )
    return f"{count} matched."
