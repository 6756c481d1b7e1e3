"""Takes one request from the event loop to the engine. Whatever may be slow runs in a thread."""

import asyncio
import concurrent.futures
import dataclasses
from collections.abc import AsyncIterator
from typing import Any

from specdec.errors import SpecdecError
from specdec.processors import Grammar
from specdec.prompting import inputs
from specdec.results import Piece
from specdec.runtime import scoring
from specdec.runtime.handle import RequestHandle
from specdec.serving.call_grammars import call_grammar
from specdec.serving.choices import Choice, Delta, Token, offsets_in
from specdec.serving.errors import ApiError, shutting_down
from specdec.serving.parameters import ChatParameters, Parameters
from specdec.serving.service import Service
from specdec.serving.tally import Tally
from specdec.serving.variables import template_variables
from specdec.text.detokenizer import Detokenizer

MOST_ENTRIES = 2**19
"""Tokens and their alternatives in one response, each of which takes 30 to 80 bytes."""


class Generation:
    """The answers to one HTTP request: `n` for each prompt, in that order."""

    def __init__(self, service: Service, parameters: Parameters, key: tuple[bool, ...]) -> None:
        """`key` marks which of the API keys the client has sent."""
        self._service, self._parameters, self._key = service, parameters, key
        self._requests: list[RequestHandle] = []
        self._is_cancelled = False
        self._echoes: list[Delta] = []
        self._has_started = False
        self.tally = Tally(len(parameters.prompts()), parameters.n)

    @property
    def unfinished(self) -> int:
        if not self._has_started:
            return self.tally.answers
        return sum(not request.done for request in self._requests)

    async def start(self) -> None:
        """Raises for bad input, so that a stream has not begun by then."""
        service, parameters = self._service, self._parameters
        run = asyncio.get_running_loop().run_in_executor
        await run(service.constraining if parameters.is_constrained else None, self._submit)
        if parameters.echoes:
            pool = None if parameters.top_count is None else service.scoring
            for prompt, request in zip(
                parameters.prompts(), self._requests[:: parameters.n], strict=True
            ):
                self._echoes.append(await run(pool, self._echo, prompt, request.prompt_tokens))
        self._has_started = True

    async def deltas(self) -> AsyncIterator[Delta]:
        """Yields the choices' news as it comes, until all have ended."""
        loop, news = asyncio.get_running_loop(), asyncio.Event()
        choices = {}
        for index, request in enumerate(self._requests):
            echoed = ""
            if self._echoes:
                echo = self._echoes[index // self._parameters.n]
                yield dataclasses.replace(echo, index=index)
                echoed = echo.text
            choices[index] = Choice(index, self._detokenizer(request.prompt_tokens), len(echoed))
            request.on_update(lambda: self._is_cancelled or loop.call_soon_threadsafe(news.set))
        while choices:
            await news.wait()
            news.clear()
            for index in list(choices):
                if pieces := self._poll(self._requests[index]):
                    self.tally.add(index, pieces)
                    delta = choices[index].add(pieces)
                    if delta.result is not None:
                        del choices[index]
                    yield delta

    def close(self) -> None:
        """Cancels what is unfinished."""
        self._is_cancelled = True
        for request in self._requests:
            request.cancel()

    def _submit(self) -> None:
        engine, defaults = self._service.engine, self._service.defaults
        parameters, encoded = self._parameters, self._encode()
        asked = self._processors(encoded[0])
        shared: dict[str, Any] = {
            "sampling": parameters.sampling(defaults.sampling),
            "processors": [x for x in defaults.processors if type(x) not in map(type, asked)]
            + asked,
            "top_logprobs": parameters.top_count or 0,
            "stop": defaults.stop if parameters.stop is None else parameters.stop,
            "eos_ids": () if parameters.ignore_eos else defaults.eos_ids,
            "prediction": parameters.predicted,
            "speculate": parameters.speculate,
            "scope": (self._key, *parameters.labels),
            # Strangers are in one scope, and acceptance would give away another's text.
            "remember": any((*self._key, *parameters.labels)),
            "skip_special_tokens": defaults.skip_special_tokens,
        }
        seed = defaults.seed if parameters.seed is None else parameters.seed % 2**64
        limit, self.tally.prompt_tokens = self._limit(encoded), sum(map(len, encoded))
        for tokens in encoded:
            for own in inputs.seeds_for(seed, parameters.n):
                request = engine.submit(tokens, max_new_tokens=limit, seed=own, **shared)
                self._requests.append(request)
                if self._is_cancelled:  # `close` may have run before the line above.
                    request.cancel()
                    return

    def _processors(self, prompt: list[int]) -> list[Any]:
        parameters, asked = self._parameters, self._parameters.processors()
        if not (isinstance(parameters, ChatParameters) and parameters.offers_tools):
            return asked
        content = next((each for each in asked if isinstance(each, Grammar)), None)
        syntax = inputs.syntax_of(self._service.engine.target, prompt)
        grammar = call_grammar(parameters, syntax, content)
        return [each for each in asked if each is not content] + ([grammar] if grammar else [])

    def _encode(self) -> list[list[int]]:
        service, parameters = self._service, self._parameters
        options = None
        if isinstance(parameters, ChatParameters):
            options = template_variables(service, parameters)
        prompts = parameters.prompts()
        return [
            inputs.encode_with_options(service.engine.target, prompt, False, label, options)
            for prompt, label in zip(prompts, inputs.labels_for(len(prompts)), strict=True)
        ]

    def _limit(self, encoded: list[list[int]]) -> int:
        """The most tokens of each answer. Refuses an echo that would make a huge response."""
        parameters = self._parameters
        limit = parameters.limit
        limit = self._service.defaults.max_new_tokens if limit is None else limit
        room = MOST_ENTRIES // (parameters.n * (1 + (parameters.top_count or 0)))
        if parameters.echoes and (room := room - sum(map(len, encoded))) < 0:
            raise ApiError(
                400,
                f"The response would list more than {MOST_ENTRIES:,} tokens and alternatives. "
                "Send fewer prompts, or lower n or logprobs.",
                "echo",
                "response_too_large",
            )
        is_built_at_once = parameters.top_count is not None and not parameters.stream
        return min(limit, room // len(encoded)) if is_built_at_once else limit

    def _echo(self, prompt: Any, tokens: list[int]) -> Delta:
        tokenizer, count = self._service.tokenizer, self._parameters.top_count
        is_text = isinstance(prompt, str)
        text = prompt if is_text else tokenizer.decode(tokens, skip_special_tokens=False)
        if count is None:
            return Delta(0, text, [])
        target = self._service.engine.target
        scored = scoring.score(target, tokens[:1], tokens[1:], top_logprobs=count)
        logprobs = [None, *scored.logprobs]
        tops = [[], *(scored.top_logprobs or [[] for _ in scored.logprobs])]
        offsets = offsets_in(text, tokenizer, tokens)
        return Delta(0, text, list(map(Token, tokens, offsets, logprobs, tops)))

    def _detokenizer(self, prompt: list[int]) -> Detokenizer | None:
        if self._parameters.top_count is None:
            return None
        service = self._service
        return Detokenizer(service.tokenizer, prompt, service.defaults.skip_special_tokens)

    def _poll(self, request: RequestHandle) -> list[Piece]:
        """Once a request has been accepted, a failure is the server's, and not the client's."""
        try:
            return request.poll()
        except concurrent.futures.CancelledError:
            raise shutting_down() from None
        except SpecdecError as error:
            raise ApiError(500, self._service.unnamed(error)) from None
