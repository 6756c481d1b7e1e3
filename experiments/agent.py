"""What does an agent's client meet at `specdec serve`, and does its memory stay flat? Linux only.

    python experiments/agent.py [--parts=conversation,soak,tools]

The server keeps its default sizes and limits. The texts are made up, so it needs no file.
The part `tools` needs the extra `clients`.
"""

import bisect
import collections
import contextlib
import functools
import itertools
import math
import os
import random
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from common import servers, tool_loops
from common.commands import download, with_empty_cache
from common.experiment import Experiment
from common.parts import Part, launch_parts
from common.tables import Row

from specdec import clock
from specdec.text.tokenizer import Tokenizer

Chat = list[dict[str, str]]

_GOODS = ("lamps", "chairs", "kettles", "books", "tents", "clocks")
_CITIES = ("Lima", "Oslo", "Cairo", "Kyoto", "Perth", "Quebec", "Naples", "Mumbai")
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": _CITIES}, "is_late": {"type": "boolean"}},
    "required": ["city", "is_late"],
    "additionalProperties": False,
}
_SETTINGS = (
    {"temperature": 0, "max_tokens": 3, "stop": "."},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.05, "max_tokens": 17},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"repetition_penalty": 1.2, "n": 3},
    {"logit_bias": {"40": 5, "41": -100}},
    {"min_tokens": 8},
    {"logprobs": True},
    {"logprobs": True, "top_logprobs": 5},
    {"logprobs": True, "top_logprobs": 20},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}},
)


def conversation(experiment: Experiment) -> Iterator[Row]:
    """Growing turns beside a client that asks for a token each second, and then other requests."""
    config = experiment.config
    tokenizer = download(config.flags.target, config.flags.draft)
    with with_empty_cache() as variables:
        for start in ("first", "second"):
            with servers.serve(variables | {"JAX_LOG_COMPILES": "1"}, **config.flags) as server:
                yield {"start": start} | _visit(server, tokenizer, config)


def _visit(server: servers.Server, tokenizer: Tokenizer, config: Any) -> Row:
    """A program that a second start loads from the disk is no compilation. The first has none."""
    before = server.compilations
    with _second_client(server) as waits:
        turns, seconds = clock.timed(lambda: [*_turns(server, tokenizer, config)])
    in_turns, peak = server.compilations - before, server.peak_megabytes
    for number, settings in enumerate(_SETTINGS, 1):
        length = config.long_prompt * number**2 // len(_SETTINGS) ** 2
        chat = _extended([], tokenizer, length, "Which order is late?", -number)
        server.complete(chat, **{"max_tokens": 12, "seed": number} | settings)
    chat = _extended([], tokenizer, config.long_prompt, "Describe these orders in a letter.", 0)
    unlimited = server.complete(chat, seed=0)
    usages = [turn["usage"] for turn in turns]
    reused = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages[1:])
    return {
        "ready, s": server.ready_seconds,
        "turns, s": seconds,
        "tokens at the end": usages[-1]["total_tokens"],
        "share reused": reused / sum(usage["total_tokens"] for usage in usages[:-1]),
        "compilations before ready": before,
        "in the turns": in_turns,
        "in the other requests": server.compilations - before - in_turns,
        "second client's requests": len(waits),
        "its longest wait, s": max(waits),
        "peak MB after the turns": peak,
        "peak MB at the end": server.peak_megabytes,
        "prompt without max_tokens": unlimited["usage"]["prompt_tokens"],
        "its answer's tokens": unlimited["usage"]["completion_tokens"],
        "its finish reason": unlimited["choices"][0]["finish_reason"],
    }


def _turns(server: servers.Server, tokenizer: Tokenizer, config: Any) -> Iterator[Any]:
    chat: Chat = []
    for turn in range(1, config.turns + 1):
        length = config.last_prompt * turn // config.turns
        chat = _extended(chat, tokenizer, length, "Sum up the new orders.", turn)
        answer = server.complete(chat, max_tokens=config.max_tokens, seed=turn)
        chat.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        yield answer


@contextlib.contextmanager
def _second_client(server: servers.Server) -> Iterator[list[float]]:
    """Gives the seconds that each of its requests took."""
    waits, done = [], threading.Event()

    def ask() -> None:
        for number in itertools.count():
            chat = [{"role": "user", "content": f"Name a number above {number}."}]
            waits.append(clock.timed(server.complete, chat, max_tokens=1)[1])
            if done.wait(max(1 - waits[-1], 0)):
                return

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            yield waits
        finally:
            done.set()
        asking.result()


def _extended(chat: Chat, tokenizer: Tokenizer, tokens: int, task: str, seed: int) -> Chat:
    """With a message whose made-up orders fill the prompt up to so many tokens."""
    orders = _orders(str(seed), tokens)

    def with_orders(characters: int) -> Chat:
        return [*chat, {"role": "user", "content": f"{orders[:characters]}\n\n{task}"}]

    def length(characters: int) -> int:
        return len(tokenizer.encode_chat(with_orders(characters)))

    return with_orders(bisect.bisect_left(range(len(orders)), tokens, key=length))


def _orders(seed: str, count: int) -> str:
    rng = random.Random(seed)
    return "\n".join(
        f"Order {rng.randrange(10_000)}: {rng.randint(2, 40)} {rng.choice(_GOODS)} for "
        f"{rng.choice(_CITIES)}, {rng.choice(['shipped', 'packed', 'late'])}."
        for _ in range(count)
    )


def soak(experiment: Experiment) -> Iterator[Row]:
    """Resident memory over many requests, each with a new prompt. Counts are running totals."""
    config, lengths = experiment.config, []

    def ask(number: int) -> int:
        tokens = random.Random(number).randint(*config.soak_tokens)
        chat = [{"role": "user", "content": f"{_orders(str(number), 1)} Write to the buyer."}]
        answer = server.complete(chat, min_tokens=tokens, max_tokens=tokens, seed=number)
        return answer["usage"]["completion_tokens"]

    with (
        servers.serve(**config.soak_flags) as server,
        ThreadPoolExecutor(config.soak_clients) as pool,
    ):
        now = server.megabytes
        for numbers in np.array_split(range(config.soak_requests), config.soak_phases):
            lengths += pool.map(ask, numbers.tolist())
            before, now = now, server.megabytes
            yield {
                "requests": len(lengths),
                "tokens": sum(lengths),
                "memory, MB": now,
                "growth, MB a request": (now - before) / len(numbers),
            }


def tools(experiment: Experiment) -> Iterator[Row]:
    """A call, its result and the answer through each client, and then an answer with reasoning."""
    config = experiment.config
    variables = os.environ | {"JAX_LOG_COMPILES": "1"}
    with servers.serve(variables, model_name="agent", **config.tools_flags) as server:

        def row(client: str, work: Callable[[], tuple[str, bool]]) -> Row:
            before, compiled = server.totals(), server.compilations
            try:
                (answer, is_right), seconds = clock.timed(work)
            except Exception as error:  # The other clients are still worth their turn.
                (answer, is_right), seconds = (repr(error), False), math.nan
            added = collections.Counter(server.totals())
            added.subtract(before)
            return {
                "client": client,
                "right": is_right,
                "requests": int(added["vllm:e2e_request_latency_seconds_count"]),
                "tokens": int(tokens := added["vllm:generation_tokens_total"]),
                "acceptance length": tokens / max(added["specdec:rounds_total"], 1),
                "compilations": server.compilations - compiled,
                "seconds": seconds,
                "answer": " ".join(answer.split())[:200],
            }

        def loop(client: str) -> tuple[str, bool]:
            tool = tool_loops.recording_tool(asked := [])
            answer = tool_loops.LOOPS[client](f"http://127.0.0.1:{server.port}/v1", "agent", tool)
            return answer, "Westquay" in asked and bool(re.search("14:32|2:32", answer))

        def reasoned() -> tuple[str, bool]:
            chat = [{"role": "user", "content": "What is 6 times 7? Answer briefly."}]
            (choice,) = server.complete(chat, reasoning_effort="high")["choices"]
            answer, reasoning = map(choice["message"].get, ("content", "reasoning_content"))
            return answer, bool(reasoning) and config.reasoned_answer in answer

        for client in config.tools_clients:
            yield row(client, functools.partial(loop, client))
        yield row("with reasoning", reasoned)


PARTS = [
    Part(conversation, "start", [["ready, s"], ["its longest wait, s"], ["peak MB at the end"]]),
    Part(soak, "requests", [["memory, MB"]]),
    Part(tools, "client", [["tokens"], ["acceptance length"]]),
]

if __name__ == "__main__":
    launch_parts("agent", PARTS)
