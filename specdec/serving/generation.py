"""Takes one request from the event loop to the engine. Whatever may be slow runs in a thread."""

import asyncio
import concurrent.futures
import dataclasses
from collections.abc import AsyncIterator, Hashable
from typing import Any

from specdec.errors import SpecdecError
from specdec.io.messages import checked_options
from specdec.results import Piece, Result
from specdec.runtime import inputs, scoring
from specdec.runtime.handle import RequestHandle
from specdec.serving.choices import Choice, Delta, Token, offsets_in
from specdec.serving.errors import ApiError, shutting_down
from specdec.serving.parameters import ChatParameters, Parameters
from specdec.serving.service import Service
from specdec.text.detokenizer import Detokenizer


class Generation:
    """The answers to one HTTP request: `n` for each prompt, in that order."""

    def __init__(self, service: Service, parameters: Parameters, key: Hashable) -> None:
        """`key` tells the clients' API keys apart."""
        self._service, self._parameters, self._key = service, parameters, key
        self._requests: list[RequestHandle] = []
        self._is_cancelled = False
        self._echoes: list[Delta] = []
        self._results: dict[int, Result] = {}

    @property
    def results(self) -> list[Result]:
        return [result for _, result in sorted(self._results.items())]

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
                if pieces := _poll(self._requests[index]):
                    delta = choices[index].add(pieces)
                    if delta.result is not None:
                        self._results[index] = delta.result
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
        asked = parameters.processors()
        shared = {
            "sampling": parameters.sampling(defaults.sampling),
            "processors": [x for x in defaults.processors if type(x) not in map(type, asked)]
            + asked,
            "top_logprobs": parameters.top_count or 0,
            "stop": defaults.stop if parameters.stop is None else parameters.stop,
            "eos_ids": defaults.eos_ids,
            "scope": (self._key, *parameters.labels),
            "skip_special_tokens": defaults.skip_special_tokens,
        }
        seed = defaults.seed if parameters.seed is None else parameters.seed % 2**64
        limit = defaults.max_new_tokens if parameters.limit is None else parameters.limit
        for tokens in encoded:
            for own in inputs.seeds_for(seed, parameters.n):
                request = engine.submit(tokens, max_new_tokens=limit, seed=own, **shared)
                self._requests.append(request)
                if self._is_cancelled:  # `close` may have run before the line above.
                    request.cancel()
                    return

    def _encode(self) -> list[list[int]]:
        service, parameters = self._service, self._parameters
        options = self._chat_options(parameters) if isinstance(parameters, ChatParameters) else None
        prompts = parameters.prompts()
        return [
            inputs.encode(service.engine.target, prompt, False, label, options)
            for prompt, label in zip(prompts, inputs.labels_for(len(prompts)), strict=True)
        ]

    def _chat_options(self, parameters: ChatParameters) -> dict[str, Any]:
        """The template's variables. A request may not bring any that it would ignore."""
        service, own = self._service, checked_options(parameters.chat_options)
        options = {**service.defaults.chat_options, **own}
        for name in service.tokenizer.ignored_by_template(parameters.messages, options):
            if name in own or name == "tool_calls":
                param = {"tools": name, "tool_calls": "messages"}.get(name, "chat_template_kwargs")
                message = f"The chat template of {service.name} ignores {name!r:.60}. Leave it out."
                raise ApiError(400, message, param, "unsupported_parameter")
        return options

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


def _poll(request: RequestHandle) -> list[Piece]:
    """Once a request has been accepted, a failure is the server's, and not the client's."""
    try:
        return request.poll()
    except concurrent.futures.CancelledError:
        raise shutting_down() from None
    except SpecdecError as error:
        raise ApiError(500, str(error)) from None
