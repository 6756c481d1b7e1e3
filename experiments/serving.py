"""What do predictions gain in a server, which schemas does it take, and does it hold up?

python experiments/serving.py --config.schemas=jsonschemabench/data
"""

import ast
import collections
import contextlib
import functools
import http.client
import json
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import servers, tables
from common.experiment import Experiment
from common.parts import Part, launch_parts
from common.tables import Row

import specdec
from specdec import clock
from specdec.processors import batching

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
            # Each goes first as often, so that a drift of the machine favours neither.
            for way, options in [*ways.items()][:: -1 if number % 2 else 1]:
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


def soak(experiment: Experiment) -> Iterator[Row]:
    """Short requests from 16 clients, some malformed or abandoned. Counts are running totals."""
    config, totals = experiment.config, collections.Counter()
    flags = {"batch_size": config.batch_size, "capacity": 256, "prefix_gb": config.soak_prefix_gb}
    target, quantize = config.soak_target
    flags |= {"target": target, "quantize": quantize, "method": config.soak_method}
    with servers.serve(**flags) as server, ThreadPoolExecutor(16) as pool:
        for numbers in np.array_split(range(config.soak_requests), config.soak_phases):
            totals.update(pool.map(functools.partial(_visit, server), numbers.tolist()))
            counts = {name: totals[name] for name in ("answered", "refused", "abandoned", "lost")}
            state = {"left in the server": server.left_over(), "memory, MB": server.megabytes}
            yield {"requests": totals.total()} | counts | state


def _visit(server: servers.Server, number: int) -> str:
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
            answer = server.stream(messages=[{"role": "user", "content": text}], **settings)
            tokens = answer.tokens if answer.is_closed else 0
        else:
            body = {"prompt": text, "logprobs": rng.choice([None, 2])} | settings
            tokens = server.ask("/v1/completions", body)[1]["usage"]["completion_tokens"]
        if 1 <= tokens <= settings["max_tokens"]:
            return "answered"
    return "lost"


PARTS = [
    Part(accepted, "schemas", [["median, ms"]]),
    Part(edit, "answer", [["tokens/s"]]),
    Part(soak, "requests", [["memory, MB"]]),
]

if __name__ == "__main__":
    launch_parts("serving", PARTS)
