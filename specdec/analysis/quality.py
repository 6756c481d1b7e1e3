"""How good a model's answers are. A tuned model's speed means nothing without this."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np

from specdec.contracts import Model
from specdec.errors import SpecdecError
from specdec.results import Result
from specdec.runtime.scoring import predictions
from specdec.training.examples import Example, check_examples
from specdec.training.repetition import is_repetitive

_SQL_TOKEN = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|\d+\.\d+|\w+|[<>!]=|<>|\S""")
_FENCED = re.compile(r"```(?:sql\b)?(.*?)(?:```|$)", re.DOTALL | re.IGNORECASE)
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")


def same_sql(text: str, reference: str) -> bool:
    """Equal tokens, but for spacing, a last semicolon, a code fence and the kind of quotes.

    Letter case counts only inside quotes. This is stricter than Spider's exact set match, which
    ignores values, aliases and the order of columns.
    """

    def tokens(sql: str) -> list[str]:
        fenced = _FENCED.search(sql)
        found = _SQL_TOKEN.findall((fenced[1] if fenced else sql).strip().rstrip(";"))
        return [f"'{token[1:-1]}'" if token[0] in "'\"" else token.lower() for token in found]

    return tokens(text) == tokens(reference)


def same_number(text: str, reference: str) -> bool:
    """GSM8K's rule: the first number after `####`, or else the last number, is the answer."""

    def final(answer: str) -> Decimal | None:
        _, marker, after = answer.partition("####")
        numbers = _NUMBER.findall(after)[:1] if marker else _NUMBER.findall(answer)[-1:]
        return Decimal(re.sub("[,$]", "", numbers[0])) if numbers else None

    return final(text) is not None and final(text) == final(reference)


@dataclasses.dataclass(frozen=True)
class Quality:
    """Figures for a set of answers.

    Attributes:
        exact_match: The share that agree with their references.
        perplexity: Of the references, for each token.
        repetitive: The share that fall into a loop.
        distinct: Different pairs of neighbouring tokens, as a share of all pairs in all answers.
    """

    exact_match: float
    perplexity: float
    repetitive: float
    distinct: float


def measure(
    model: Model,
    results: Sequence[Result],
    examples: Sequence[Example],
    same: Callable[[str, str], bool] = same_sql,
) -> Quality:
    """Judges the model's `results` for the prompts of held-out `examples`."""
    return Quality(
        float(np.mean(matches(model, results, examples, same))),
        perplexity(model, examples),
        float(np.mean([is_repetitive(result.tokens) for result in results])),
        distinct([result.tokens for result in results]),
    )


def matches(
    model: Model,
    results: Sequence[Result],
    examples: Sequence[Example],
    same: Callable[[str, str], bool] = same_sql,
) -> list[bool]:
    """Whether each result agrees with its example's answer."""
    if [result.prompt_tokens for result in results] != [list(e.prompt) for e in examples]:
        raise SpecdecError("The results answer other prompts. Pass one for each example, in order.")
    if (tokenizer := model.info.tokenizer) is None:
        raise SpecdecError(f"{model.info.name} has no tokenizer. Add one to compare answers.")
    pairs = zip(results, examples, strict=True)
    return [same(result.text, tokenizer.decode(example.answer)) for result, example in pairs]


def distinct(answers: Sequence[Sequence[int]], size: int = 2) -> float:
    """Different runs of `size` tokens as a share of all such runs, or 0 if there are none."""
    runs = [tuple(ids[i : i + size]) for ids in answers for i in range(len(ids) - size + 1)]
    return len(set(runs)) / max(len(runs), 1)


def perplexity(model: Model, examples: Sequence[Example]) -> float:
    """Of the answers' tokens, given their prompts."""
    check_examples(examples, model)
    logprobs = [predictions(model, each.prompt, each.answer).logprobs for each in examples]
    return float(np.exp(-np.concatenate(logprobs).mean(dtype=float)))
