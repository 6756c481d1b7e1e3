"""Text in, text out."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from specdec.contracts import Drafter, Model, Verifier
from specdec.decoding.notices import Tally
from specdec.decoding.shared import SharedState
from specdec.errors import SpecdecError
from specdec.prompting import inputs
from specdec.prompting.inputs import Prompt
from specdec.results import Piece, Result
from specdec.runtime import inline, request
from specdec.runtime.request import PredictionOption, SamplingOption
from specdec.runtime.scheduler import Scheduler


def generate(
    target: Model,
    prompts: Prompt | Sequence[Prompt],
    *,
    drafter: Drafter | None = None,
    verifier: Verifier | None = None,
    sampling: SamplingOption | Sequence[SamplingOption] = None,
    max_new_tokens: int | Sequence[int] = request.DEFAULT_TOKENS,
    seed: int | Sequence[int] | None = None,
    stop: str | Sequence[str] | None = None,
    eos_ids: Sequence[int] | None = None,
    chat: bool = True,
    chat_options: Mapping[str, Any] | None = None,
    skip_special_tokens: bool = True,
    batch_size: int | None = None,
    processors: Sequence[Any] | None = None,
    top_logprobs: int | Sequence[int] = 0,
    prediction: PredictionOption = None,
    speculate: bool | Sequence[bool] = True,
    shared: SharedState | None = None,
) -> Any:
    """Answers one prompt with a `Result`, or a list of prompts with a list of them.

    Args:
        target: The model whose output is wanted.
        prompts: A prompt is a string, a list of token ids or a list of chat messages. A last
            message of the assistant is continued.
        drafter: One of `specdec.drafters`. None decodes without speculation.
        verifier: One of `specdec.verifiers`. By default `Match()`, with which every drafter gives
            the tokens of plain decoding.
        sampling: One for all prompts, or one for each. By default, greedy. "checkpoint" takes the
            settings in generation_config.json.
        max_new_tokens: The limit for every answer, or one for each.
        seed: One for each prompt, or one from which theirs are derived. By default, a fresh one.
        stop: Strings that end an answer. They may contain special tokens.
        eos_ids: By default, the checkpoint's, and its end of a turn. `()` never stops early.
        chat: Whether strings get the model's chat template, if it has one. Only a string without
            it can spell special tokens.
        chat_options: Variables of the chat template, such as `tools` and `enable_thinking`.
        skip_special_tokens: False keeps them in the text, but for the EOS.
        batch_size: Rows decoded together. By default, up to 8. A row that ends gets the next
            prompt, as in an `Engine`.
        processors: A list of `specdec.processors`, such as a `JsonSchema`, or of your own
            `Processor`s. One list for all prompts, or one for each.
        top_logprobs: How many of the likeliest tokens to report at each position.
        prediction: A text or ids that much of the answer may repeat, such as a file before its
            edit. It is drafted from, with any drafter or none. One for all prompts, or one each.
        speculate: False drafts nothing. One for all prompts, or one for each.
        shared: Keeps what the drafter learns for later calls. By default, it lasts for this one.

    Raises:
        SpecdecError: For bad input, before anything compiles. Also if the target gives NaN for a
            prompt. The others are still answered, and the error's `results` holds them in order,
            with None for each that has failed.
    """
    options = {name: value for name, value in locals().items() if name in request.OPTIONS}
    listed, single = inputs.as_list(prompts)
    outcomes = [*inline.in_order(*inline.schedule(target, listed, **options), Tally(len(listed)))]
    if failed := [i for i, outcome in enumerate(outcomes) if not isinstance(outcome, Result)]:
        error: Any = outcomes[failed[0]]
        if not single:
            error = SpecdecError(
                f"Prompt {failed[0]}: {error} This error's `results` holds the "
                f"{len(listed) - len(failed):,} answers that were finished."
            )
        error.results = [x if isinstance(x, Result) else None for x in outcomes]
        raise error
    return outcomes[0] if single else outcomes


def stream(target: Model, prompt: Prompt, **options: Any) -> Iterator[Piece]:
    """Yields a `Piece` for each token as the rounds finish. Takes the options of `generate`.

    The pieces' texts add up to the text of `generate`, and the last piece carries the `Result`.
    """
    listed = request.one_prompt("stream", prompt)
    request.check_options("stream", options)
    return _pieces(inline.schedule(target, listed, **options)[1])


def _pieces(scheduler: Scheduler) -> Iterator[Piece]:
    with contextlib.closing(inline.run(scheduler, is_streamed=True)) as updates:
        for sequence in updates:
            if sequence.error is not None:
                raise sequence.error
            yield from sequence.new_pieces()
