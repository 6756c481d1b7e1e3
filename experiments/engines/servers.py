"""Any engine's server on loopback, and one client for them all."""

import contextlib
import json
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from specdec import SpecdecError, clock

_PATIENCE_SECONDS = 1800
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Server:
    """It is frozen between its turns, so that no idle thread of it can spin."""

    def __init__(self, process: psutil.Process, url: str) -> None:
        self._process, self._url = process, url
        process.suspend()

    def turn(self, prompts: Sequence[list[int]], parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Sends the prompts at once. `first` is their mean wait for a token, in seconds."""
        self._process.resume()
        watch = clock.Stopwatch()
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = [*pool.map(lambda x: self._stream({"prompt": x, **parameters}), prompts)]
        seconds = watch.seconds
        self._process.suspend()
        texts, counts, waits = zip(*answers, strict=True)
        first = statistics.mean(waits)
        return {"texts": texts, "tokens": sum(counts), "first": first, "seconds": seconds}

    def _stream(self, body: Mapping[str, Any]) -> tuple[str, int, float]:
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        request = urllib.request.Request(
            f"{self._url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        watch = clock.Stopwatch()
        with _open(request, timeout=_PATIENCE_SECONDS) as response:
            lines = [(line[6:], watch.seconds) for line in response if line.startswith(b"data: {")]
        chunks = [json.loads(line) for line, _ in lines]
        if not (chunks and chunks[-1].get("usage")):
            raise SpecdecError(f"A stream broke off: {chunks[-1:]}")
        texts = ["".join(choice["text"] for choice in chunk["choices"]) for chunk in chunks]
        first = next((at for text, (_, at) in zip(texts, lines, strict=True) if text), lines[-1][1])
        return "".join(texts), chunks[-1]["usage"]["completion_tokens"], first


@contextlib.contextmanager
def serving(command: Sequence[str]) -> Iterator[Server]:
    """Runs a command that takes `--host` and `--port`, and waits until it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    url, address = f"http://{host}:{port}", ["--host", host, "--port", str(port)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*command, *address], stdout=log, stderr=log)
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    printed = log.read().decode(errors="replace")[-2000:]
                    raise SpecdecError(f"{' '.join(command)} did not start:\n{printed}")
                time.sleep(0.1)
            yield Server(psutil.Process(process.pid), url)
        finally:
            process.kill()
            process.wait()


def _is_healthy(url: str) -> bool:
    try:
        with _open(f"{url}/health", timeout=_PATIENCE_SECONDS):
            return True
    except OSError:
        return False
