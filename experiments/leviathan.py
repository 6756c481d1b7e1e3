"""Leviathan et al., "Fast Inference from Transformers via Speculative Decoding".

python experiments/leviathan.py --config.prompts=question.jsonl
"""

from collections.abc import Iterator

import numpy as np
from lab import Lab, speed
from studies import Row, Study, launch

import specdec
from specdec import Sampling, drafters, verifiers
from specdec.analysis import Contestant, acceptance, theory
from specdec.decoding.statistics import Stats
from specdec.runtime import inputs
from specdec.testing import TableModel

_DRAFTS = ("draft", "middle")


def table_1(lab: Lab) -> Iterator[Row]:
    """Speed-up and arithmetic with a free draft: the formula, and the loop on two biased coins."""
    fair = TableModel(np.log([[[0.5, 0.5]]]))
    for rate, length in lab.config.table_1:
        coin = TableModel(np.log([[[1.5 - rate, rate - 0.5]]]))
        results = specdec.generate(
            fair,
            [[0]] * lab.config.coin_rows,
            drafter=drafters.DraftModel(coin, length),
            verifier=verifiers.Rejection(),
            sampling=Sampling(temperature=1),
            max_new_tokens=lab.config.coin_tokens,
            seed=0,
        )
        stats = Stats.pooled([result.stats for result in results])
        yield {
            "case": f"acceptance {rate}, length {length}",
            "tokens a round by formula": theory.tokens_per_round(rate, length),
            "tokens a round": stats.tokens_per_round,
            "arithmetic by formula": theory.extra_arithmetic(rate, length),
            "arithmetic": (stats.drafted + stats.rounds) / len(stats.from_drafter),
        }


def drafts(lab: Lab) -> Iterator[Row]:
    """Acceptance on the target's own text. The n-grams count the file's other prompts."""
    target, prompts = lab.model("target"), lab.short_prompts
    others = {str(record.first_prompt()) for record in lab.records()} - set(map(str, prompts))
    texts = (inputs.encode(target, text, chat=False) for text in others)
    counts = acceptance.NGrams(texts, target.vocab_size)
    for temperature in (0, 1):
        sampling = Sampling(temperature)
        answers = lab.answers(prompts, sampling)
        p = lab.distributions("target", answers, sampling)
        guesses = {
            model.__name__: acceptance.probabilities(
                np.concatenate([model(answer) for answer in answers]), sampling
            )
            for model in (counts.unigram, counts.bigram)
        } | {lab.label(role): lab.distributions(role, answers, sampling) for role in _DRAFTS}
        for name, q in guesses.items():
            row = {"draft": name, "temperature": temperature, "tokens": len(p)}
            yield row | {"acceptance": acceptance.by_rejection(p, q).mean()}


def predictions(lab: Lab) -> Iterator[Row]:
    """The paper's formula, which takes checking to be free, and ours, which prices it."""
    lengths = dict(zip(_DRAFTS, lab.config.lengths, strict=True))
    methods = {
        role: Contestant(drafters.DraftModel(lab.model(role), length), verifiers.Rejection())
        for role, length in lengths.items()
    }
    for temperature in (0, 1):
        raced = lab.race(methods, lab.short_prompts, sampling=Sampling(temperature))
        for role, found in raced.items():
            given = found.acceptance, lengths[role], found.draft_step
            yield {
                "case": f"{lab.label(role)}, temperature {temperature}",
                **dict(zip(("acceptance", "length", "draft step"), given, strict=True)),
                **speed(found),
                "by the formula": theory.speedup(*given),
                "with checking priced": theory.speedup(*given, found.widths),
            }


def lenience(lab: Lab) -> Iterator[Row]:
    """Lossy below 1: what lenience gains at temperature 1, and the target's opinion of the text."""
    drafter = drafters.DraftModel(lab.model("draft"), lab.config.lengths[0])
    for value in lab.config.leniences:
        rule = verifiers.Lenient(value)
        answers = lab.answers(lab.short_prompts, Sampling(1), drafter=drafter, verifier=rule)
        stats = Stats.pooled([answer.stats for answer in answers])
        yield {
            "lenience": value,
            "acceptance": stats.acceptance_rate,
            "tokens a round": stats.tokens_per_round,
            "mean logprob": np.concatenate([answer.logprobs for answer in answers]).mean(),
        }


if __name__ == "__main__":
    pairs = [(name, f"{name} by formula") for name in ("tokens a round", "arithmetic")]
    launch(
        "leviathan",
        [
            Study(table_1, "case", pairs),
            Study(drafts, "draft", [["acceptance"]], by="temperature"),
            Study(predictions, "case", [["speed-up", "by the formula", "with checking priced"]]),
            Study(lenience, "lenience", [["acceptance"], ["mean logprob"]]),
        ],
    )
