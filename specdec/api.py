"""Text in, text out."""

from collections.abc import Iterator, Sequence
from typing import Any

from specdec.contracts import Drafter, Model, Sampling, Verifier
from specdec.results import Piece
from specdec.runtime import inputs, scheduling
from specdec.runtime.inputs import Prompt


def generate(
    target: Model,
    prompts: Prompt | Sequence[Prompt],
    *,
    drafter: Drafter | None = None,
    verifier: Verifier | None = None,
    sampling: Sampling | None = None,
    max_new_tokens: int = scheduling.DEFAULT_TOKENS,
    seed: int | Sequence[int] | None = None,
    stop: str | Sequence[str] | None = None,
    eos_ids: Sequence[int] | None = None,
    chat: bool = True,
    batch_size: int | None = None,
) -> Any:
    """Answers one prompt with a `Result`, or a list of prompts with a list of them.

    Args:
        target: The model whose output is wanted.
        prompts: A prompt is a string, a list of token ids or a list of chat messages.
        drafter: One of `specdec.drafters`. None decodes without speculation.
        verifier: One of `specdec.verifiers`. By default `Match()`, with which every drafter gives
            the tokens of plain decoding.
        sampling: By default, greedy.
        max_new_tokens: The limit for each answer.
        seed: One for each prompt, or one from which theirs are derived. By default, a fresh one.
        stop: Strings that end an answer.
        eos_ids: By default, the checkpoint's. `()` never stops early.
        chat: Whether strings get the model's chat template, if it has one.
        batch_size: Rows decoded together. By default, up to 8.

    Raises:
        SpecdecError: For bad input, before anything compiles.
    """
    listed, single = inputs.as_list(prompts)
    batches = scheduling.plan(
        target,
        listed,
        drafter=drafter,
        verifier=verifier,
        sampling=sampling,
        max_new_tokens=max_new_tokens,
        seed=seed,
        stop=stop,
        eos_ids=eos_ids,
        chat=chat,
        batch_size=batch_size,
    )
    results = [result for job in batches for result in job.run()]
    return results[0] if single else results


def stream(target: Model, prompt: Prompt, **options: Any) -> Iterator[Piece]:
    """Yields a `Piece` for each token as the rounds finish. Takes the options of `generate`.

    The pieces' texts add up to the text of `generate`, and the last piece carries the `Result`.
    """
    return _pieces(scheduling.single_job("stream", target, prompt, options))


def _pieces(job: scheduling.Job) -> Iterator[Piece]:
    job.start()
    shown, count = 0, 0
    while not job.finished:
        job.advance(1)
        tokens, accepted = job.tokens(0), job.from_drafter(0)
        for index in range(count, len(tokens) - job.finished):
            text = job.text_so_far(0, index + 1)[shown:]
            shown += len(text)
            yield Piece(text, tokens[index], accepted[index])
        count = len(tokens)
    result = job.results()[0]
    token, from_drafter = (tokens[-1], accepted[-1]) if tokens else (None, False)
    yield Piece(result.text[shown:], token, from_drafter, result)
