"""What `Engine.submit` returns."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from specdec.decoding.notices import LOGGER
from specdec.prompting import sources
from specdec.results import Piece, Result
from specdec.runtime.request import Request


class RequestHandle:
    """A submitted request. Iterate over it for its pieces, or wait for its `result`.

    Any thread may use it. If the request has failed, iteration, `result` and `poll` raise its
    error, which after `cancel` is `concurrent.futures.CancelledError`.

    Attributes:
        prompt_tokens: The prompt's ids, chat template included.
        seed: Gives this answer again.
    """

    def __init__(self, request: Request, withdraw: Callable[[], None]) -> None:
        # A copy, since the engine later names the request's cached prefixes by its prompt.
        self.prompt_tokens, self.seed = sources.continued(request.prompt, ()), request.seed
        self._withdraw = withdraw
        self._changed = threading.Condition()
        self._pieces: list[Piece] = []
        self._polled = 0
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[], Any]] = []

    @property
    def done(self) -> bool:
        """Whether it has been answered, has failed or was cancelled."""
        return self._error is not None or bool(self._pieces and self._pieces[-1].result)

    def __iter__(self) -> Iterator[Piece]:
        given = 0
        while True:
            with self._changed:
                while len(self._pieces) == given and not self.done:
                    self._changed.wait()
                pieces = self._pieces[given:]
            if not pieces:
                return self._raise_error()
            given += len(pieces)
            yield from pieces

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the whole answer. After `timeout` seconds, raises `TimeoutError` instead."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.done, timeout):
                raise TimeoutError(f"The request is still running after {timeout} seconds.")
        self._raise_error()
        result = self._pieces[-1].result
        assert result is not None
        return result

    def poll(self) -> list[Piece]:
        """The pieces since the last poll, without waiting."""
        with self._changed:
            self._raise_error()
            first, self._polled = self._polled, len(self._pieces)
            return self._pieces[first:]

    def on_update(self, callback: Callable[[], Any]) -> None:
        """Calls `callback` now, and whenever there is something new to `poll`.

        It runs in the engine's thread, or in the one that cancels, so it must not block.
        """
        with self._changed:
            if not self.done:
                self._callbacks.append(callback)
        callback()

    def cancel(self) -> None:
        """Ends the request at once. Its row is free after the slice that is running."""
        if self.publish([], CancelledError("The request was cancelled.")):
            self._withdraw()

    def publish(self, pieces: list[Piece], error: BaseException | None) -> bool:
        """For the engine. Returns whether the request was still open."""
        with self._changed:
            if self.done:
                return False
            self._pieces += pieces
            self._error, callbacks = error, self._callbacks[:]
            if self.done:
                self._callbacks.clear()
            self._changed.notify_all()
        for callback in callbacks:
            try:
                callback()
            except Exception:
                LOGGER.exception("A request's callback has failed.")
        return True

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error
