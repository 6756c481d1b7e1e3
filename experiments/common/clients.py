"""Starts `specdec serve` on loopback, and plays its clients."""

import collections
import contextlib
import dataclasses
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from specdec import clock

_PATIENCE_SECONDS = 600


@dataclasses.dataclass(frozen=True)
class Streamed:
    """One streamed answer, with the seconds until its first and its last chunk."""

    text: str
    tokens: int
    accepted: int
    first: float
    last: float


@dataclasses.dataclass(frozen=True)
class Served:
    """A running server."""

    process: subprocess.Popen
    port: int
    log: Path
    ready_seconds: float
    """From the launch until it announced its address."""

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
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=_PATIENCE_SECONDS)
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

    def stream(self, messages: list, **parameters: Any) -> Streamed:
        """Raises unless the whole answer arrives."""
        body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        watch = clock.Stopwatch()
        with self.sent("/v1/chat/completions", body | parameters) as connection:
            lines = [(line, watch.seconds) for line in connection.getresponse()]
        if [line for line, _ in lines[-2:]] != [b"data: [DONE]\n", b"\n"]:
            raise ValueError(f"The stream broke off: {lines[-2:]}")
        *chunks, last = (json.loads(line.removeprefix(b"data: ")) for line, _ in lines[:-2:2])
        return Streamed(
            text="".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks),
            tokens=last["usage"]["completion_tokens"],
            accepted=last["usage"]["completion_tokens_details"]["accepted_prediction_tokens"],
            first=lines[0][1],
            last=lines[-1][1],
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
def serve(variables: Mapping[str, str] | None = None, /, **flags: Any) -> Iterator[Served]:
    """Runs the command with these flags, but for any that is None. It must then end cleanly."""
    given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    command = [sys.executable, "-m", "specdec", "serve", "--port=0", *given]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        watch = clock.Stopwatch()
        process = subprocess.Popen(command, stderr=log, env=variables)
        try:
            while not (found := re.search(r"127\.0\.0\.1:(\d+)/v1", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"The server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.1)
            yield Served(process, int(found[1]), Path(log.name), watch.seconds)
            process.terminate()
            if status := process.wait(_PATIENCE_SECONDS):
                raise RuntimeError(f"After SIGTERM, the server ended with status {status}.")
        finally:
            process.kill()
            process.wait()
