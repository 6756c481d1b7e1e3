"""What all requests share: the engine, the default settings and the queue."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from specdec.contracts import Sampling
from specdec.decoding.notices import LOGGER
from specdec.errors import PromptTooLong, SpecdecError
from specdec.io.escaping import for_terminal
from specdec.models.encoder import refuse_encoder
from specdec.processors.token_bytes import token_bytes
from specdec.runtime.engine import Engine
from specdec.runtime.request import UNLIMITED
from specdec.serving.errors import ApiError
from specdec.serving.metrics import Metrics
from specdec.serving.parameters import Parameters
from specdec.text.tokenizer import Tokenizer

DEFAULT_QUEUE = 256


@dataclasses.dataclass(frozen=True)
class Defaults:
    """The options of `generate` for a request that does not set them."""

    sampling: Sampling = dataclasses.field(default_factory=lambda: Sampling(temperature=1))
    max_new_tokens: int = UNLIMITED
    seed: int | None = None
    stop: tuple[str, ...] = ()
    eos_ids: tuple[int, ...] | None = None
    chat_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    skip_special_tokens: bool = True
    processors: tuple[Any, ...] = ()


class _Queued(Protocol):
    @property
    def unfinished(self) -> int: ...


class Service:
    """One engine under one name. Only the event loop's thread admits requests.

    Args:
        engine: Its target must have a tokenizer.
        name: What clients give as `model`.
        defaults: For what a request leaves out.
        exact: Whether the target and the verifier are.
        max_queue: The most answers that may be waiting or running.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        defaults: Defaults,
        *,
        exact: bool = True,
        max_queue: int = DEFAULT_QUEUE,
    ) -> None:
        # A speech model would take a client's text for the path of a file.
        refuse_encoder(engine.target, "Serving")
        tokenizer = engine.target.info.tokenizer
        if not isinstance(tokenizer, Tokenizer):
            raise SpecdecError(f"{name} has no tokenizer.json, which a server needs.")
        self.engine, self.name, self.defaults, self.tokenizer = engine, name, defaults, tokenizer
        self.exact, self.max_queue = exact, max_queue
        self.stopping = asyncio.Event()
        """Once set, unfinished requests end with an error."""
        self.metrics, self._admitted = Metrics(engine, name), set[_Queued]()
        # Threads of their own, so that ordinary requests never wait behind these.
        self.constraining = concurrent.futures.ThreadPoolExecutor(2, "specdec-schema")
        self.scoring = concurrent.futures.ThreadPoolExecutor(1, "specdec-score")
        self._spellings = token_bytes(tokenizer)

    @property
    def queued(self) -> int:
        """An answer that has ended holds no place, even if its client never reads it."""
        return sum(each.unfinished for each in list(self._admitted))

    def spell(self, token: int) -> bytes:
        """The bytes that a token adds to a text, or a special token's name."""
        own = self._spellings[token] if token < len(self._spellings) else b""
        return own or self.tokenizer.spelling(token).encode()

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"This server has the model {self.name!r}, not {name!r:.100}."
            raise ApiError(404, message, "model", "model_not_found")

    @contextlib.contextmanager
    def admitted(self, parameters: Parameters, answers: _Queued) -> Iterator[None]:
        """Holds the request's places in the queue."""
        self.check_model(parameters.model)
        count = len(parameters.prompts()) * parameters.n
        if count > self.max_queue:
            message = f"The request has {count:,} answers, and the limit is {self.max_queue:,}."
            raise ApiError(400, f"{message} Send fewer prompts, or lower n.", "n")
        if self.queued + count > self.max_queue:
            message = f"The queue is full, with {self.queued:,} answers waiting or running."
            raise ApiError(429, f"{message} Try again shortly.", code="queue_full")
        self._admitted.add(answers)
        try:
            yield
        finally:
            self._admitted.remove(answers)

    def public_error(self, error: Exception) -> ApiError:
        """What a client is told of a failure."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, PromptTooLong):  # Clients look for these words, or for the code.
            start = f"This model's maximum context length is {self.engine.capacity} tokens."
            return ApiError(400, f"{start} {self.unnamed(error)}", code="context_length_exceeded")
        if isinstance(error, SpecdecError):
            return ApiError(400, self.unnamed(error))
        LOGGER.error(for_terminal("".join(traceback.format_exception(error))))
        kind = type(error).__name__
        return ApiError(500, f"The request failed with {kind}. See the server's log.")

    def unnamed(self, error: SpecdecError) -> str:
        """The library's messages call a model by the path that it was loaded from."""
        name = self.engine.target.info.name
        pattern = rf"(?<![\w/])(?<![Tt]he )(?<![Tt]his ){re.escape(name)}(?![\w/])"
        return re.sub(pattern, "the model", str(error))

    def close(self) -> None:
        for pool in (self.constraining, self.scoring):
            pool.shutdown(wait=False, cancel_futures=True)
