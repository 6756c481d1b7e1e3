"""What do predictions and speculation gain in a server, and does it hold up under load?

python experiments/serving.py --config.prompts=question.jsonl
"""

import ast
import collections
import contextlib
import functools
import http.client
import itertools
import json
import random
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from common import clients, tables
from common.experiment import Experiment
from common.parts import Part, launch_parts
from common.tables import Row

import specdec
from specdec import clock
from specdec.processors import batching
from specdec.prompting import inputs

_MALFORMED = (
    b'{"prompt": "One, two',
    b"\xff\xfe\x00",
    b"[]",
    {"prompt": ""},
    {"prompt": [10**9]},
    {"prompt": "One", "n": 0},
    {"prompt": "One", "temperature": "warm"},
    {"prompt": "One", "suffix": "three"},
    {"prompt": "One", "logit_bias": {"999999999": 1}},
)
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}}


def accepted(experiment: Experiment) -> Iterator[Row]:
    """A random sample of JSONSchemaBench's schemas, built for the model's tokens."""
    config, target = experiment.config, experiment.model("target")
    texts, seconds = [json.dumps(_SCHEMA)], []
    batching.prepare(target, [specdec.processors.JsonSchema(texts[0])], target.info.eos_ids)
    if config.schemas:
        folders = (Path(config.schemas, name) for name in ("Github_easy", "Github_medium"))
        files = sorted(file for folder in folders for file in folder.iterdir())
        texts = [file.read_text("utf-8") for file in random.Random(0).sample(files, 200)]
    for text in texts:
        with contextlib.suppress(specdec.SpecdecError):
            watch = clock.Stopwatch()
            batching.prepare(target, [specdec.processors.JsonSchema(text)], target.info.eos_ids)
            seconds.append(watch.seconds)
    yield {"schemas": len(texts), "accepted": len(seconds), "median, ms": 1e3 * np.median(seconds)}


def edit(experiment: Experiment) -> Iterator[Row]:
    """A function is renamed. Plain decoding writes each answer's start. Prefill is not timed."""
    config, timings = experiment.config, collections.defaultdict(list)
    answers: dict[str, list[specdec.Result]] = collections.defaultdict(list)
    files = random.Random(0).sample(_functions(*config.edit_lines), config.edit_prompts)
    sizes = {"batch_size": config.batch_size, "capacity": config.edit_capacity}
    with specdec.Engine(experiment.model("target"), **sizes) as engine:
        engine.warm_up()
        for number, (name, old) in enumerate(files):
            task = f"Repeat this file exactly, but rename the function `{name}` to `compute`."
            prompt = f"{task}\n\n{old}"
            engine.submit(prompt, max_new_tokens=1).result()  # Now the prompt can be reused.
            ways = {
                "plain": {"max_new_tokens": config.edit_plain_tokens},
                "predicted": {"max_new_tokens": config.edit_tokens, "prediction": old},
            }
            for way, options in _in_turn(ways, number):
                answer, seconds = clock.timed(engine.submit(prompt, **options).result)
                answers[way].append(answer)
                timings[way].append((len(answer.tokens), seconds))
    olds = [set(old.splitlines()) for _, old in files]
    for way, own in answers.items():
        tokens, seconds = np.sum(timings[way], 0)
        pairs = zip(own, answers["plain"], strict=True)
        kept = [x in old for y, old in zip(own, olds, strict=True) for x in y.text.splitlines()]
        yield {
            "answer": way,
            "tokens": int(tokens),
            "same starts": sum(x.tokens[: len(y.tokens)] == y.tokens for x, y in pairs),
            "share of lines unchanged": np.mean(kept),
            "tokens/s": tokens / seconds,
        } | tables.speedup_columns(timings[way], timings["plain"])


def _functions(fewest: int, most: int) -> list[tuple[str, str]]:
    """The names and the code blocks of the standard library's functions of so many lines."""
    found = []
    for path in sorted(Path(ast.__file__).parent.glob("*.py")):
        lines = (text := path.read_text("utf-8")).split("\n")
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef):
                own = lines[node.lineno - 1 : node.end_lineno]
                if fewest <= len(own) <= most:
                    found.append((node.name, "\n".join(["```python", *own, "```"])))
    return found


def load(experiment: Experiment) -> Iterator[Row]:
    """`specdec serve` with several streaming clients, each of which asks again when answered."""
    config, most = experiment.config, max(count for count, _ in experiment.config.clients)
    needed = config.repeats * sum(requests for _, requests in config.clients)
    # Each is asked once, since the servers would reuse it.
    prompts = iter(experiment.prompts(needed, config.longest))
    shared = _flags(config.target) | {"batch_size": most, "capacity": 256}
    draft = {"draft": config.draft[0], "draft_quantize": config.draft[1] or "none"}

    def play(server: clients.Served, count: int, asked: Sequence[Any]) -> tuple[list, float]:
        ask = functools.partial(server.stream, max_tokens=config.answer_tokens, temperature=0)
        with ThreadPoolExecutor(count) as pool:
            return clock.timed(lambda: list(pool.map(ask, map(inputs.as_messages, asked))))

    with (
        clients.serve(method="plain", **shared) as plain,
        clients.serve(method="auto", **shared, **draft) as auto,
    ):
        servers = {"plain": plain, "auto": auto}
        for server in servers.values():
            play(server, 1, ["Hello."])
        for count, requests in config.clients:
            answers, timings = collections.defaultdict(list), collections.defaultdict(list)
            for repeat in range(config.repeats):
                asked = list(itertools.islice(prompts, requests))
                for name, server in _in_turn(servers, repeat):
                    own, seconds = play(server, count, asked)
                    answers[name] += own
                    timings[name].append((sum(answer.tokens for answer in own), seconds))
            for name in servers:
                own, (tokens, seconds) = answers[name], np.sum(timings[name], 0)
                pairs = zip(own, answers["plain"], strict=True)
                yield {
                    "clients": count,
                    "method": name,
                    "first token, median s": np.median([answer.first for answer in own]),
                    "answer, median s": np.median([answer.last for answer in own]),
                    "answer, slowest s": max(answer.last for answer in own),
                    "tokens/s": tokens / seconds,
                    **tables.speedup_columns(timings[name], timings["plain"]),
                    "share drafted": sum(answer.accepted for answer in own) / tokens,
                    "same answers": sum(mine.text == other.text for mine, other in pairs),
                }


def soak(experiment: Experiment) -> Iterator[Row]:
    """Short requests from 16 clients, some malformed or abandoned. Counts are running totals."""
    config, totals = experiment.config, collections.Counter()
    flags = {"batch_size": config.batch_size, "capacity": 256, "prefix_gb": config.soak_prefix_gb}
    flags |= _flags(config.soak_target) | {"method": config.soak_method}
    with clients.serve(**flags) as server, ThreadPoolExecutor(16) as pool:
        for numbers in np.array_split(range(config.soak_requests), config.soak_phases):
            totals.update(pool.map(functools.partial(_visit, server), numbers.tolist()))
            counts = {name: totals[name] for name in ("answered", "refused", "abandoned", "lost")}
            state = {"left in the server": server.left_over(), "memory, MB": server.megabytes}
            yield {"requests": totals.total()} | counts | state


def _visit(server: clients.Served, number: int) -> str:
    """One request of the soak. It is lost unless it gets the response that it should."""
    rng = random.Random(number)
    kind = rng.choices(["whole", "stream", "malformed", "abandoned"], [5, 2, 2, 1])[0]
    text = f"{number},"
    settings = {"max_tokens": rng.randint(1, 2), "temperature": rng.choice([0, 1]), "seed": number}
    with contextlib.suppress(OSError, http.client.HTTPException, ValueError, KeyError):
        if kind == "malformed":
            status, body = server.ask("/v1/completions", rng.choice(_MALFORMED))
            return "refused" if status == 400 and body["error"]["message"] else "lost"
        if kind == "abandoned":
            long = {"prompt": text, "max_tokens": 200, "min_tokens": 200, "stream": number % 2 == 0}
            with server.sent("/v1/completions", long) as connection:
                if long["stream"]:
                    connection.getresponse().readline()
                else:
                    time.sleep(rng.uniform(0, 0.5))
            return "abandoned"
        if kind == "stream":
            tokens = server.stream([_user(text)], **settings).tokens
        else:
            body = {"prompt": text, "logprobs": rng.choice([None, 2])} | settings
            tokens = server.ask("/v1/completions", body)[1]["usage"]["completion_tokens"]
        if 1 <= tokens <= settings["max_tokens"]:
            return "answered"
    return "lost"


def _flags(model: tuple[str, str | None]) -> dict[str, Any]:
    return dict(zip(("target", "quantize"), model, strict=True))


def _in_turn(named: dict[str, Any], repeat: int) -> list[tuple[str, Any]]:
    """Each goes first as often, so that a drift of the machine favours none."""
    return list(named.items())[:: -1 if repeat % 2 else 1]


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


PARTS = [
    Part(accepted, "schemas", [["median, ms"]]),
    Part(edit, "answer", [["tokens/s"]]),
    Part(load, "clients", [["tokens/s"], ["answer, median s"]], by="method"),
    Part(soak, "requests", [["memory, MB"]]),
]

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the children are ended too.
    launch_parts("serving", PARTS)
