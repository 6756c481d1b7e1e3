"""Leviathan et al., "Fast Inference from Transformers via Speculative Decoding".

python experiments/leviathan.py --config.prompts=question.jsonl
"""

from collections.abc import Iterator

import numpy as np
from common import acceptance
from common.experiment import Experiment
from common.parts import Part, launch_parts
from common.tables import Row, prediction_columns

import specdec
from specdec import Sampling, drafters, verifiers
from specdec.analysis import Contestant, theory
from specdec.decoding.statistics import Stats
from specdec.prompting import inputs
from specdec.testing import TableModel

_DRAFTS = ("draft", "middle")


def table_1(experiment: Experiment) -> Iterator[Row]:
    """Acceptance length and operations with a free draft: the formula, and the loop on coins."""
    fair = TableModel(np.log([[[0.5, 0.5]]]))
    for rate, length in experiment.config.table_1:
        coin = TableModel(np.log([[[1.5 - rate, rate - 0.5]]]))
        results = specdec.generate(
            fair,
            [[0]] * experiment.config.coin_rows,
            drafter=drafters.DraftModel(coin, length),
            verifier=verifiers.Rejection(),
            sampling=Sampling(temperature=1),
            max_new_tokens=experiment.config.coin_tokens,
            seed=0,
        )
        stats = Stats.pooled([result.stats for result in results])
        yield {
            "case": f"acceptance rate {rate}, draft length {length}",
            "acceptance length by formula": theory.tokens_per_round(rate, length),
            "acceptance length": stats.tokens_per_round,
            "relative operations by formula": theory.extra_arithmetic(rate, length),
            "relative operations": (stats.drafted + stats.rounds) / len(stats.from_drafter),
        }


def drafts(experiment: Experiment) -> Iterator[Row]:
    """Acceptance rates on the target's own text. The n-grams count the file's other prompts."""
    target, prompts = experiment.model("target"), experiment.short_prompts
    others = experiment.texts() - set(map(str, prompts))
    texts = (inputs.encode(target, text, chat=False) for text in others)
    counts = acceptance.NGrams(texts, target.vocab_size)
    for temperature in (0, 1):
        sampling = Sampling(temperature)
        answers = experiment.answers(prompts, sampling)
        p = experiment.distributions("target", answers, sampling)
        candidates = {
            model.__name__: acceptance.probabilities(
                np.concatenate([model(answer) for answer in answers]), sampling
            )
            for model in (counts.unigram, counts.bigram)
        } | {
            experiment.label(role): experiment.distributions(role, answers, sampling)
            for role in _DRAFTS
        }
        for name, q in candidates.items():
            row = {"draft": name, "temperature": temperature, "tokens": len(p)}
            yield row | {"acceptance rate": acceptance.by_rejection(p, q).mean()}


def predictions(experiment: Experiment) -> Iterator[Row]:
    """The paper's formula, where verification costs one step, and one with its measured cost."""
    lengths = dict(zip(_DRAFTS, experiment.config.lengths, strict=True))
    methods = {
        role: Contestant(drafters.DraftModel(experiment.model(role), length), verifiers.Rejection())
        for role, length in lengths.items()
    }
    for temperature in (0, 1):
        measured = experiment.benchmark(
            methods, experiment.short_prompts, sampling=Sampling(temperature)
        )
        for role, found in measured.items():
            case = f"{experiment.label(role)}, temperature {temperature}"
            yield {"case": case} | prediction_columns(found, lengths[role])


def lenience(experiment: Experiment) -> Iterator[Row]:
    """What lenience, which is lossy below 1, gains and costs at temperature 1."""
    drafter = drafters.DraftModel(experiment.model("draft"), experiment.config.lengths[0])
    for value in experiment.config.leniences:
        rule = verifiers.Lenient(value)
        answers = experiment.answers(
            experiment.short_prompts, Sampling(1), drafter=drafter, verifier=rule
        )
        stats = Stats.pooled([answer.stats for answer in answers])
        yield {
            "lenience": value,
            "acceptance rate": stats.acceptance_rate,
            "acceptance length": stats.tokens_per_round,
            "mean logprob": np.concatenate([answer.logprobs for answer in answers]).mean(),
        }


if __name__ == "__main__":
    pairs = [(name, f"{name} by formula") for name in ("acceptance length", "relative operations")]
    launch_parts(
        "leviathan",
        [
            Part(table_1, "case", pairs),
            Part(drafts, "draft", [["acceptance rate"]], by="temperature"),
            Part(
                predictions,
                "case",
                [["speed-up", "predicted by the paper", "predicted with verification cost"]],
            ),
            Part(lenience, "lenience", [["acceptance rate"], ["mean logprob"]]),
        ],
    )
