"""The options of `generate`, and the requests that they make of its prompts."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from specdec.contracts import Model, Sampling
from specdec.decoding.decode import checked_sampling, padded_eos_ids
from specdec.decoding.top_logprobs import check as check_top_logprobs
from specdec.errors import SpecdecError, check_integer, check_switch, check_type
from specdec.io.messages import EncodedChat
from specdec.processors.batching import Prepared, constraint_of, prepare, prepare_each
from specdec.processors.matching import Compiled
from specdec.prompting import inputs, sources
from specdec.text.syntax import Syntax

DEFAULT_TOKENS = 256
UNLIMITED = 2**30
"""A limit with which an answer runs to the end of the context."""

SamplingOption = Sampling | Literal["checkpoint"] | None
PredictionOption = str | Sequence[int] | Sequence[str | Sequence[int] | None] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """One checked and encoded prompt, with everything else that its answer depends on."""

    prompt: list[int]
    seed: int
    budget: int
    sampling: Sampling
    eos_ids: np.ndarray
    stops: tuple[str, ...]
    skip_special_tokens: bool
    top_logprobs: int
    processors: Prepared = ()
    scope: Hashable = None
    """Only requests of one scope share cached prefixes and the drafter's shared state."""
    syntax: Syntax | None = None
    """How the answer marks reasoning and tool calls."""
    prediction: Sequence[int] = ()
    speculate: bool = True
    remember: bool = True
    """If not, it shares nothing that the drafter learns, not even within its scope."""

    @property
    def constraint(self) -> Compiled | None:
        return constraint_of(self.processors)

    @property
    def size(self) -> int:
        """The capacity that it needs, if the model's context allows that much."""
        return max(len(self.prompt) + self.budget, sources.text_length(self.prompt))


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that belong to requests. `generate` explains them."""

    sampling: SamplingOption | Sequence[SamplingOption] = None
    max_new_tokens: int | Sequence[int] = DEFAULT_TOKENS
    seed: int | Sequence[int] | None = None
    stop: str | Sequence[str] | None = None
    eos_ids: Sequence[int] | None = None
    chat: bool = True
    chat_options: Mapping[str, Any] | None = None
    skip_special_tokens: bool = True
    processors: Sequence[Any] | None = None
    top_logprobs: int | Sequence[int] = 0
    prediction: PredictionOption = None
    speculate: bool | Sequence[bool] = True

    def requests(self, target: Model, prompts: Sequence[Any]) -> list[Request]:
        count = len(prompts)
        if self.chat_options and all(map(inputs.is_token_ids, prompts)):
            raise SpecdecError("chat_options are for the chat template, and token ids get none.")
        settings = [
            inputs.processors_for(target, x)
            for x in inputs.one_each("sampling", self.sampling, count)
        ]
        samplings = [checked_sampling(sampling) for sampling, _ in settings]
        ends = padded_eos_ids(target, target.info.eos_ids if self.eos_ids is None else self.eos_ids)
        check_switch("skip_special_tokens", self.skip_special_tokens)
        budgets = inputs.one_each("max_new_tokens", self.max_new_tokens, count)
        tops = inputs.one_each("top_logprobs", self.top_logprobs, count)
        for budget, top in zip(budgets, tops, strict=True):
            check_integer("max_new_tokens", budget, 0)
            check_top_logprobs(top, target)
        stops, seeds = inputs.stop_strings(target, self.stop), inputs.seeds_for(self.seed, count)
        predictions = _predictions(target, self.prediction, count)
        switches = inputs.one_each("speculate", self.speculate, count)
        for switch, prediction in zip(switches, predictions, strict=True):
            check_switch("speculate", switch)
            if prediction and not switch:
                raise SpecdecError("A prediction is drafted from, so it needs speculate=True.")
        encoded = [
            inputs.encode_with_options(target, prompt, self.chat, label, self.chat_options)
            for prompt, label in zip(prompts, inputs.labels_for(count), strict=True)
        ]
        requests = [
            Request(
                prompt=list(tokens) if isinstance(tokens, EncodedChat) else tokens,
                seed=seeds[i],
                budget=int(budgets[i]),
                sampling=samplings[i],
                eos_ids=ends,
                stops=stops,
                skip_special_tokens=self.skip_special_tokens,
                top_logprobs=int(tops[i]),
                syntax=inputs.syntax_of(target, tokens),
                prediction=predictions[i],
                speculate=bool(switches[i]),
            )
            for i, tokens in enumerate(encoded)
        ]
        # Last, since a constraint takes the longest.
        stopping = ends[ends >= 0].tolist()
        syntaxes = [request.syntax for request in requests]
        for i, own in enumerate(prepare_each(target, self.processors, stopping, count, syntaxes)):
            # The checkpoint's processors give way to the caller's of the same kind.
            others = [x for x in settings[i][1] if type(x) not in map(type, own)]
            processors = prepare(target, others, stopping) + own
            requests[i] = dataclasses.replace(requests[i], processors=processors)
        return requests


REQUEST_OPTIONS = tuple(field.name for field in dataclasses.fields(Options))
OPTIONS = ("drafter", "verifier", *REQUEST_OPTIONS, "batch_size", "shared")


def check_options(caller: str, options: Mapping[str, Any], known: Sequence[str] = OPTIONS) -> None:
    """Refuses an unknown keyword. By default, those of `generate` are known."""
    if unknown := sorted(options.keys() - known):
        raise SpecdecError(f"{caller} has no option {unknown[0]!r}. It has {', '.join(known)}.")


def one_prompt(caller: str, prompt: inputs.Prompt) -> list[Any]:
    """The prompt, as a list of one."""
    listed, single = inputs.as_list(prompt)
    if not single:
        raise SpecdecError(f"{caller} takes one prompt. Use generate for a list of them.")
    return listed


def _predictions(target: Model, given: Any, count: int) -> list[Sequence[int]]:
    given = inputs.without_array(given)
    if isinstance(given, list | tuple) and all(isinstance(x, int | np.integer) for x in given):
        return [_predicted_ids(target, given)] * count
    return [_predicted_ids(target, each) for each in inputs.one_each("prediction", given, count)]


def _predicted_ids(target: Model, given: Any) -> Sequence[int]:
    given = inputs.without_array(given)
    check_type("prediction", given, str | list | tuple | None, "a string or a list of token ids")
    if isinstance(given, str):
        if (tokenizer := target.info.tokenizer) is None:
            raise SpecdecError(f"{target.info.name} has no tokenizer. Give the prediction as ids.")
        if len(given) > (most := target.max_context * tokenizer.longest_token):
            raise SpecdecError(f"The prediction has over {most:,} characters, which no answer can.")
        return [x for x in tokenizer.encode(given, special_tokens=False) if x < target.vocab_size]
    for token in given or ():
        check_integer("A token id in prediction", token, 0, target.vocab_size - 1)
    return [*map(int, given or ())]
