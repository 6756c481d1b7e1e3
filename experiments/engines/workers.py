"""An engine in a process that is frozen between its turns, so that no idle thread can spin."""

import ctypes
import importlib
import multiprocessing
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

import psutil

from engines.base import Answer

MODULES = {"specdec": "ours", "llama.cpp": "llama", "transformers": "pytorch"}
_SET_PARENT_DEATH_SIGNAL = 1


class Worker:
    def __init__(self, engine: str, *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._child = context.Process(target=_serve, args=(far_end, engine, arguments))
        self._child.start()
        far_end.close()
        self._process = psutil.Process(self._child.pid)

    def decode(self, settings: dict, prompt: list[int], limit: int, eos_ids: list[int]) -> dict:
        self._process.resume()
        self._pipe.send((settings, prompt, limit, eos_ids))
        try:
            figures = self._pipe.recv()
        except EOFError:
            raise RuntimeError(f"The engine ended while running {settings}.") from None
        self._process.suspend()
        return figures

    def close(self) -> None:
        self._child.kill()
        self._child.join()


def _serve(pipe: Connection, name: str, arguments: tuple) -> None:
    if sys.platform == "linux":  # Or a killed run would leave its frozen engines behind.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    engine = importlib.import_module(f"engines.{MODULES[name]}").Engine(*arguments)
    while True:
        settings, prompt, limit, eos_ids = pipe.recv()
        engine.prepare(settings, prompt, Answer(limit, eos_ids))
        answer = Answer(limit, eos_ids)
        engine.decode(settings, prompt, answer)
        pipe.send(answer.figures())
