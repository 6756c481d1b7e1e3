"""Chen et al., "Accelerating Large Language Model Decoding with Speculative Sampling".

python experiments/chen.py --config.prompts=question.jsonl --config.code=HumanEval.jsonl.gz

The code that the model writes is never run.
"""

from collections.abc import Iterator

from lab import Lab, speed
from scipy import stats
from studies import Row, Study, launch

from specdec import Sampling, drafters, verifiers
from specdec.analysis import Contestant, acceptance


def _tasks(lab: Lab) -> Iterator[tuple[str, list, Sampling, bool]]:
    """Each task's prompts, its sampling settings in the paper, and whether it is a chat."""
    count, longest = lab.config.count, lab.config.longest
    yield (
        "summaries",
        lab.prompts(count, longest, only="summarization"),
        Sampling(1, top_p=0.8),
        True,
    )
    yield "HumanEval", lab.prompts(count, longest, "code"), Sampling(0.8, top_p=0.95), False


def lengths(lab: Lab) -> Iterator[Row]:
    """Speed-up, the share of guesses that are kept, and a round's time, by the draft's length."""
    methods = {
        str(length): Contestant(
            drafters.DraftModel(lab.model("draft"), length), verifiers.Rejection()
        )
        for length in lab.config.lengths
    }
    for task, prompts, sampling, chat in _tasks(lab):
        for length, found in lab.race(methods, prompts, sampling=sampling, chat=chat).items():
            yield {
                "task": task,
                "length": int(length),
                **speed(found),
                "guesses kept": found.accepted / found.drafted,
                "ms a round": 1e3 * found.tokens_per_round / found.tokens_per_second.value,
            }


def distribution(lab: Lab) -> Iterator[Row]:
    """Is each token a draw from the target? Its rank is then uniform. Lenience is a control."""
    drafter = drafters.DraftModel(lab.model("draft"), 4)
    rules = {"rejection": verifiers.Rejection(), "lenience 0.1, lossy": verifiers.Lenient(0.1)}
    for task, prompts, sampling, chat in _tasks(lab):
        for name, rule in rules.items():
            options = {"chat": chat, "max_new_tokens": lab.config.tested_tokens}
            answers = lab.answers(prompts, sampling, drafter=drafter, verifier=rule, **options)
            p, q = (lab.distributions(role, answers, sampling) for role in ("target", "draft"))
            tokens = [token for answer in answers for token in answer.tokens]
            ranks = acceptance.ranks(p, q, tokens, seed=0)
            low, high = stats.norm.interval(0.95, ranks.mean(), stats.sem(ranks))
            yield {
                "task": task,
                "rule": name,
                "tokens": len(tokens),
                "mean rank": ranks.mean(),
                "mean rank low": low,
                "mean rank high": high,
                "p-value": stats.kstest(ranks, "uniform").pvalue,
            }


if __name__ == "__main__":
    launch(
        "chen",
        [
            Study(lengths, "length", [["speed-up"], ["guesses kept"], ["ms a round"]], by="task"),
            Study(distribution, "task", [["mean rank"]], by="rule"),
        ],
    )
