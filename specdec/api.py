"""Text in, text out."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from specdec.contracts import Drafter, Model, Sampling, Verifier
from specdec.decoding.notices import Tally
from specdec.results import Piece
from specdec.runtime import inputs, scheduling
from specdec.runtime.inputs import Prompt


def generate(
    target: Model,
    prompts: Prompt | Sequence[Prompt],
    *,
    drafter: Drafter | None = None,
    verifier: Verifier | None = None,
    sampling: Sampling | Literal["checkpoint"] | None = None,
    max_new_tokens: int = scheduling.DEFAULT_TOKENS,
    seed: int | Sequence[int] | None = None,
    stop: str | Sequence[str] | None = None,
    eos_ids: Sequence[int] | None = None,
    chat: bool = True,
    chat_options: Mapping[str, Any] | None = None,
    skip_special_tokens: bool = True,
    batch_size: int | None = None,
) -> Any:
    """Answers one prompt with a `Result`, or a list of prompts with a list of them.

    Args:
        target: The model whose output is wanted.
        prompts: A prompt is a string, a list of token ids or a list of chat messages. A last
            message of the assistant is continued.
        drafter: One of `specdec.drafters`. None decodes without speculation.
        verifier: One of `specdec.verifiers`. By default `Match()`, with which every drafter gives
            the tokens of plain decoding.
        sampling: By default, greedy. "checkpoint" takes the settings in generation_config.json.
        max_new_tokens: The limit for each answer.
        seed: One for each prompt, or one from which theirs are derived. By default, a fresh one.
        stop: Strings that end an answer. They may contain special tokens.
        eos_ids: By default, the checkpoint's, and its end of a turn. `()` never stops early.
        chat: Whether strings get the model's chat template, if it has one. Only a string without
            it can spell special tokens.
        chat_options: Variables of the chat template, such as `tools` and `enable_thinking`.
        skip_special_tokens: False keeps them in the text, but for the EOS.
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
        chat_options=chat_options,
        skip_special_tokens=skip_special_tokens,
        batch_size=batch_size,
    )
    results, tally = [], Tally(len(listed))
    for job in batches:
        results += job.run()
        tally.add(len(results) - tally.done)
    return results[0] if single else results


def stream(target: Model, prompt: Prompt, **options: Any) -> Iterator[Piece]:
    """Yields a `Piece` for each token as the rounds finish. Takes the options of `generate`.

    The pieces' texts add up to the text of `generate`, and the last piece carries the `Result`.
    """
    return _pieces(scheduling.single_job("stream", target, prompt, options))


def _pieces(job: scheduling.Job) -> Iterator[Piece]:
    job.start()
    while not job.finished:
        count = job.length(0)
        job.advance(1)
        yield from job.pieces(0, count)
