"""Starts `specdec serve` or another engine's server on loopback, and plays its clients."""

import collections
import contextlib
import dataclasses
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from common.commands import specdec_command
from specdec import SpecdecError, clock

_HOST, _PATIENCE_SECONDS = "127.0.0.1", 1800


@dataclasses.dataclass(frozen=True)
class Streamed:
    """One streamed answer."""

    text: str
    tokens: int
    first: float
    """The seconds until its first text."""
    is_closed: bool
    """Whether it ended with `[DONE]`."""


@dataclasses.dataclass
class Server:
    """A running server."""

    process: subprocess.Popen
    port: int
    log: Path
    ready_seconds: float = 0.0
    """From the launch until it was healthy."""

    @property
    def is_healthy(self) -> bool:
        with contextlib.suppress(OSError), self.sent("/health") as connection:
            return connection.getresponse().status == 200
        return False

    @property
    def megabytes(self) -> float:
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    @property
    def peak_megabytes(self) -> float:
        """Linux only. Unlike `getrusage`, it does not start at the parent's size."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024 / 1e6

    @property
    def compilations(self) -> int:
        """So far, if it was started with JAX_LOG_COMPILES=1."""
        return self.log.read_text().count("Finished XLA compilation of")

    @contextlib.contextmanager
    def sent(self, path: str, body: Mapping[str, Any] | bytes | None = None) -> Iterator[Any]:
        """A connection on which the request has gone out. Without a body, that is a GET."""
        connection = http.client.HTTPConnection(_HOST, self.port, timeout=_PATIENCE_SECONDS)
        with contextlib.closing(connection):
            data = json.dumps(body).encode() if isinstance(body, Mapping) else body
            headers = {"Content-Type": "application/json"}
            connection.request("GET" if body is None else "POST", path, data, headers)
            yield connection

    def ask(self, path: str, body: Mapping[str, Any] | bytes | None = None) -> tuple[int, Any]:
        with self.sent(path, body) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def complete(self, messages: list, **parameters: Any) -> Any:
        """A whole chat completion. Raises if it is refused."""
        status, body = self.ask("/v1/chat/completions", {"messages": messages} | parameters)
        if status != 200:
            raise RuntimeError(f"The server answered {parameters} with status {status}: {body}")
        return body

    def stream(self, **parameters: Any) -> Streamed:
        """The answer to a `prompt` or to `messages`. Raises unless all of it arrives."""
        is_chat, watch = "messages" in parameters, clock.Stopwatch()
        body = parameters | {"stream": True, "stream_options": {"include_usage": True}}
        with self.sent("/v1/chat/completions" if is_chat else "/v1/completions", body) as sent:
            lines = [(line.strip(), watch.seconds) for line in sent.getresponse() if line.strip()]
        chunks = [(json.loads(line[6:]), at) for line, at in lines if line.startswith(b"data: {")]
        if not (chunks and (usage := chunks[-1][0].get("usage"))):
            raise SpecdecError(f"A stream broke off: {[line for line, _ in lines[-2:]]}")
        pieces = [
            (choice["delta"]["content"] if is_chat else choice["text"], at)
            for chunk, at in chunks
            for choice in chunk["choices"]
        ]
        return Streamed(
            text="".join(text for text, _ in pieces),
            tokens=usage["completion_tokens"],
            first=next((at for text, at in pieces if text), chunks[-1][1]),
            is_closed=lines[-1][0] == b"data: [DONE]",
        )

    def totals(self) -> dict[str, float]:
        """The figures of /metrics by name, summed over their labels."""
        from prometheus_client.parser import text_string_to_metric_families

        with self.sent("/metrics") as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        totals: dict[str, float] = collections.defaultdict(float)
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name] += sample.value
        return totals

    def left_over(self) -> int:
        """How many answers the server still holds, after a moment in which to drop them."""
        for _ in range(100):
            health = self.ask("/health")[1]
            if not (count := max(health["queued"], health["running"] + health["waiting"])):
                break
            time.sleep(0.05)
        return count


@contextlib.contextmanager
def running(command: Sequence[str], variables: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Runs a command that takes `--host` and `--port`, and waits until it is healthy."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the server is ended too.
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        watch, address = clock.Stopwatch(), ["--host", _HOST, "--port", str(port)]
        process = subprocess.Popen([*command, *address], stdout=log, stderr=log, env=variables)
        server = Server(process, port, Path(log.name))
        try:
            while not server.is_healthy:
                if process.poll() is not None:
                    printed = server.log.read_text(errors="replace")[-2000:]
                    raise SpecdecError(f"{' '.join(command)} did not start:\n{printed}")
                time.sleep(0.1)
            server.ready_seconds = watch.seconds
            yield server
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def serve(variables: Mapping[str, str] | None = None, /, **flags: Any) -> Iterator[Server]:
    """Runs `specdec serve` with these flags. It must then end cleanly."""
    with running(specdec_command("serve", **flags), variables) as server:
        yield server
        server.process.terminate()
        if status := server.process.wait(_PATIENCE_SECONDS):
            raise RuntimeError(f"After SIGTERM, the server ended with status {status}.")
