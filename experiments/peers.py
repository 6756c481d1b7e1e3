"""Benchmarks specdec against transformers and llama.cpp, on the same token ids.

    python experiments/peers.py --prompts=FILE --out=peers.jsonl
    python experiments/peers.py ... --only='specdec/*,llama.cpp/16/*' --config.max_new_tokens=32

It needs the `peers` extra, but `--quick` leaves out the libraries that are not installed. The same
command continues an interrupted run.
"""

import collections
import contextlib
import fnmatch
import importlib.metadata
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import app, flags
from common.launcher import QUICK_PROMPTS, launch
from engines.files import checkpoint_file
from engines.workers import Worker

# The engines' processes import this file too, so specdec and JAX are imported only in functions.
if TYPE_CHECKING:
    from common.experiment import Experiment

PROMPTS = flags.DEFINE_string("prompts", None, "A prompt file. First turns are used.")
LIMIT = flags.DEFINE_integer("limit", None, "Sample this many prompts.", lower_bound=1)
ONLY = flags.DEFINE_list("only", "*", "Patterns of the methods to run, named ENGINE/BITS/METHOD.")

_MODULES = {"llama.cpp": ["llama_cpp", "gguf"], "transformers": ["transformers", "torch"]}
_PACKAGES = {"llama.cpp": ["llama-cpp-python"], "transformers": ["transformers", "torch"]}

Entries = dict[str, dict[int, dict[str, Any]]]
"""The timings of each method, by the number of the prompt."""


def main(experiment: "Experiment") -> None:
    from common.stored_results import open_results

    from specdec.analysis import Workload
    from specdec.io.files import read_json
    from specdec.text.tokenizer import Tokenizer

    config = experiment.config.to_dict()
    names = chosen(
        [name for name, _ in (*config["contestants"], *config["prefill"])], experiment.quick
    )
    for part in config.keys() & {"contestants", "prefill", "fewer_tokens"}:
        config[part] = {name: settings for name, settings in config[part] if name in names}
    checkpoint_file(config["target"], "tokenizer_config.json")
    tokenizer = Tokenizer.from_folder(checkpoint_file(config["target"], "tokenizer.json").parent)
    eos = read_json(checkpoint_file(config["target"], "config.json")).get("eos_token_id")
    eos_ids = [eos] if isinstance(eos, int) else eos or []
    workload = Workload(Path(PROMPTS.value), limit=LIMIT.value, turns=1)
    prompts = [
        tokenizer.encode_chat([{"role": "user", "content": p}] if isinstance(p, str) else p)
        for p in (question.prompt for question in workload)
    ]
    packages = {package for name in names for package in _PACKAGES.get(name.split("/")[0], [])}
    versions = {package: importlib.metadata.version(package) for package in sorted(packages)}
    total = (
        len(config["contestants"]) * len(prompts)
        + len(config["prefill"]) * config["prefill_repeats"]
    )

    def is_finished(entries: Iterable[dict[str, Any]]) -> bool:
        return len(list(entries)) == total

    settings = config | {"prompts": workload.digest}
    with open_results(experiment.out, settings, is_finished, versions) as journal:
        # One width of weights at a time, which halves the memory. No ratio spans two.
        for bits in dict.fromkeys(name.split("/")[1] for name in names):
            measure(config, bits, prompts, eos_ids, journal)
        print(summary(config, by_name(journal)))


def chosen(names: list[str], skip_missing: bool) -> list[str]:
    """The methods that `--only` selects, and whose libraries are installed."""
    from specdec import SpecdecError

    names = [name for name in names if any(fnmatch.fnmatch(name, each) for each in ONLY.value)]
    for engine, modules in _MODULES.items():
        own = fnmatch.filter(names, f"{engine}/*")
        missing = [module for module in modules if not importlib.util.find_spec(module)]
        if own and missing:
            cause = f"{engine} cannot run, because {missing[0]} is not installed."
            if not skip_missing:
                raise SpecdecError(
                    f"{cause} Install the `peers` extra, or leave it out with --only."
                )
            print(f"{cause} It is left out.\n", flush=True)
            names = [name for name in names if name not in own]
    if not names:
        raise app.UsageError("--only matches no method of the config that can run.")
    return names


def by_name(entries: Iterable[dict[str, Any]]) -> Entries:
    found: Entries = collections.defaultdict(dict)
    for entry in entries:
        found[entry["name"]][entry["prompt"]] = entry
    return found


def measure(
    config: dict, bits: str, prompts: list[list[int]], eos: list[int], journal: Any
) -> None:
    """Every method answers a prompt before any gets the next, in alternating order."""
    text = list(
        itertools.islice(itertools.cycle(itertools.chain(*prompts)), config["prefill_tokens"])
    )
    turns = [(config["contestants"], i, p, config["max_new_tokens"]) for i, p in enumerate(prompts)]
    turns += [(config["prefill"], index, text, 1) for index in range(config["prefill_repeats"])]
    context = max(len(prompt) + limit for group, _, prompt, limit in turns if group) + 32
    done, workers = by_name(journal), {}
    with contextlib.ExitStack() as stack:
        for group, index, prompt, limit in turns:
            for name in list(group)[:: -1 if index % 2 else 1]:
                engine, width, _ = name.split("/")
                if width != bits or index in done[name]:
                    continue
                if engine not in workers:
                    workers[engine] = Worker(engine, config["target"], config["draft"], context)
                    stack.callback(workers[engine].close)
                tokens = min(limit, config.get("fewer_tokens", {}).get(name, limit))
                entry = workers[engine].decode(group[name], prompt, tokens, eos)
                journal.append({"name": name, "prompt": index, **entry})
                print(
                    f"{name}, prompt {index + 1}: first token in {entry['first_token_seconds']:.2f}"
                    f" s, then {entry['timed_tokens']} in {entry['decode_seconds']:.2f} s",
                    file=sys.stderr,
                )


def summary(config: dict, entries: Entries) -> str:
    from specdec.analysis.bench.intervals import of_totals
    from specdec.analysis.bench.tables import render, table

    def timed(name: str) -> list[tuple[float, float]]:
        rows = [entry for _, entry in sorted(entries[name].items())]
        if name in config["prefill"]:
            return [(config["prefill_tokens"], row["first_token_seconds"]) for row in rows]
        return [(row["timed_tokens"], row["decode_seconds"]) for row in rows]

    def speed(name: str) -> Any:
        return of_totals(timed(name), lambda tokens, seconds: tokens / seconds)

    def best(patterns: Sequence[str]) -> str | None:
        pool = config["prefill" if "prefill" in patterns[0] else "contestants"]
        names = [name for pattern in patterns for name in fnmatch.filter(pool, pattern)]
        return max(names, key=lambda name: speed(name).value, default=None)

    fewer = config.get("fewer_tokens", {})
    speeds = [
        [
            name,
            f"{speed(name):.1f}",
            *agreement(entries[name], entries[config["reference"]], fewer.get(name)),
        ]
        for name in config["contestants"]
    ]
    speeds += [[name, f"{speed(name):.1f}", "", ""] for name in config["prefill"]]
    ratios = []
    for ours, theirs, goal in config["ratios"]:
        if (first := best([ours])) and (second := best(theirs)):
            pairs = [(*a, *b) for a, b in zip(timed(first), timed(second), strict=True)]
            ratio = of_totals(pairs, lambda a, s, b, t: (a / s) / (b / t))
            met = "met" if ratio.value >= goal else "MISSED"
            ratios.append([first, second, f"{ratio:.2f}", f"{goal:.2f}", met])
    return render(
        table(["method", "tokens/s", "same answers", "same tokens"], speeds),
        f"Answers and leading tokens are compared with those of {config['reference']}.",
        table(["this", "against", "ratio", "goal", ""], ratios, labels=2),
    )


def agreement(own: dict[int, dict], reference: dict[int, dict], limit: int | None) -> list[str]:
    pairs = [(own[index]["tokens"], entry["tokens"][:limit]) for index, entry in reference.items()]
    if not pairs:
        return ["", ""]
    leading = sum(len(os.path.commonprefix(pair)) for pair in pairs)  # noqa: RUF071
    total = sum(len(tokens) for _, tokens in pairs)
    return [f"{sum(a == b for a, b in pairs)}/{len(pairs)}", f"{leading}/{total}"]


if __name__ == "__main__":
    launch(
        main,
        config="peers.py",
        out="peers.jsonl",
        quick={"prompts": QUICK_PROMPTS},
        required=["prompts"],
    )
