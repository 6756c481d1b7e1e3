"""Chen et al., "Accelerating Large Language Model Decoding with Speculative Sampling".

python experiments/chen.py --config.prompts=question.jsonl --config.code=HumanEval.jsonl.gz

The code that the model writes is never run.
"""

from collections.abc import Iterator

from common import acceptance
from common.experiment import Experiment
from common.parts import Part, launch_parts
from common.tables import Row, speed_columns
from scipy import stats

from specdec import Sampling, drafters, verifiers
from specdec.analysis import Contestant


def _tasks(experiment: Experiment) -> Iterator[tuple[str, list, Sampling, bool]]:
    """Each task's prompts, its sampling settings in the paper, and whether it is a chat."""
    count, longest = experiment.config.count, experiment.config.longest
    yield (
        "summaries",
        experiment.prompts(count, longest, only="summarization"),
        Sampling(1, top_p=0.8),
        True,
    )
    yield "HumanEval", experiment.prompts(count, longest, "code"), Sampling(0.8, top_p=0.95), False


def lengths(experiment: Experiment) -> Iterator[Row]:
    """Speed-up, the fraction of draft tokens accepted, and time per round, by draft length."""
    methods = {
        str(length): Contestant(
            drafters.DraftModel(experiment.model("draft"), length), verifiers.Rejection()
        )
        for length in experiment.config.lengths
    }
    for task, prompts, sampling, chat in _tasks(experiment):
        for length, found in experiment.benchmark(
            methods, prompts, sampling=sampling, chat=chat
        ).items():
            yield {
                "task": task,
                "draft length": int(length),
                **speed_columns(found),
                "fraction accepted": found.accepted / found.drafted,
                "ms per round": 1e3 * found.tokens_per_round / found.tokens_per_second.value,
            }


def distribution(experiment: Experiment) -> Iterator[Row]:
    """If each token is a sample from the target, its rank is uniform. Lenience is a control."""
    drafter = drafters.DraftModel(experiment.model("draft"), 4)
    rules = {"rejection": verifiers.Rejection(), "lenience 0.1, lossy": verifiers.Lenient(0.1)}
    for task, prompts, sampling, chat in _tasks(experiment):
        for name, rule in rules.items():
            options = {"chat": chat, "max_new_tokens": experiment.config.tested_tokens}
            answers = experiment.answers(
                prompts, sampling, drafter=drafter, verifier=rule, **options
            )
            p, q = (
                experiment.distributions(role, answers, sampling) for role in ("target", "draft")
            )
            tokens = [token for answer in answers for token in answer.tokens]
            ranks = acceptance.ranks(p, q, tokens, seed=0)
            low, high = stats.norm.interval(0.95, ranks.mean(), stats.sem(ranks))
            yield {
                "task": task,
                "verifier": name,
                "tokens": len(tokens),
                "mean rank": ranks.mean(),
                "mean rank low": low,
                "mean rank high": high,
                "p-value": stats.kstest(ranks, "uniform").pvalue,
            }


if __name__ == "__main__":
    launch_parts(
        "chen",
        [
            Part(
                lengths,
                "draft length",
                [["speed-up"], ["fraction accepted"], ["ms per round"]],
                by="task",
            ),
            Part(distribution, "task", [["mean rank"]], by="verifier"),
        ],
    )
