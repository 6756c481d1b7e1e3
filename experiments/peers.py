"""Races `specdec serve` against the servers of ik_llama.cpp and llama.cpp, on whole requests.

    python experiments/peers.py --prompts=FILE --ik_llama=FOLDER --llama=FOLDER
    python experiments/peers.py ... --widths=int8 --clients=16 --limit=32 --out=clients.jsonl
    python experiments/peers.py ... --config=configs/peers.py:gguf --out=gguf.jsonl

Each folder has that peer's llama-server and llama-quantize, built for this processor. One client
streams the same token ids from each server in turn. A peer first tries its settings on other
prompts, and races with the fastest. The same command continues an interrupted run.
"""

import collections
import contextlib
import itertools
import signal
import statistics
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from absl import app, flags
from common import tables
from common.commands import download, specdec_command
from common.experiment import Experiment
from common.gguf_files import converted
from common.launcher import QUICK_PROMPTS, launch
from common.servers import Server, Streamed, running

from specdec import SpecdecError, clock, ops
from specdec.analysis import Workload
from specdec.analysis.bench.intervals import of_totals
from specdec.analysis.bench.journal import Journal
from specdec.limits import thread_count
from specdec.storage.environment import environment

PROMPTS = flags.DEFINE_string("prompts", None, "A prompt file. First turns are used.")
LIMIT = flags.DEFINE_integer("limit", 30, "Sample this many prompts.", lower_bound=1)
CLIENTS = flags.DEFINE_integer("clients", 1, "Requests that are sent at once.", lower_bound=1)
WIDTHS = flags.DEFINE_list("widths", None, "The config's weights to race. By default, all.")
FOLDERS = {
    "ik_llama.cpp": flags.DEFINE_string("ik_llama", None, "The folder of ik_llama.cpp's programs."),
    "llama.cpp": flags.DEFINE_string("llama", None, "The folder of llama.cpp's programs."),
}
OURS = "specdec"

Turn = list[list[int]]
"""Prompts that are sent at once."""
Timings = dict[str, list[dict[str, Any]]]
"""Each contestant's, in the order of the turns."""


def main(experiment: Experiment) -> None:
    config = experiment.config.to_dict()
    widths = WIDTHS.value or [*config["widths"]]
    if not set(widths) <= set(config["widths"]):
        raise app.UsageError(f"Choose --widths from {', '.join(config['widths'])}.")
    folders = {name: Path(flag.value).expanduser() for name, flag in FOLDERS.items() if flag.value}
    for name, folder in folders.items():
        if not (folder / "llama-server").is_file():
            raise SpecdecError(
                f"{folder} has no llama-server. Pass the folder of {name}'s programs."
            )
    workload = Workload(Path(PROMPTS.value), limit=LIMIT.value, turns=1)
    timed, trials, warming = split(config, workload)
    context = max(len(x) for turn in timed + trials for x in turn) + config["max_new_tokens"] + 128
    settings = config | {"prompts": workload.digest, "clients": CLIENTS.value}
    with Journal(experiment.out, settings | environment()) as journal:
        race = Race(journal, warming, config["sampling"])
        for width in widths:
            commands = {OURS: our_command(config, width, folders)}
            for name, folder in folders.items():
                rivals = their_commands(config, width, name, folder, context)
                best = race.fastest(f"{width}, {name}", rivals, trials, config["trial_tokens"])
                print(f"At {width}, {name} is fastest with: {best or 'no speculation'}")
                commands[name] = rivals[best]
            timings = race.run(width, commands, timed, config["max_new_tokens"])
            rows = [row(name, own, timings[OURS]) for name, own in timings.items()]
            print(f"\n{width}, on {ops.instruction_set()}\n\n{tables.markdown(rows)}", flush=True)


def split(config: Mapping[str, Any], workload: Workload) -> tuple[list[Turn], list[Turn], Turn]:
    """The turns to time, and of the other prompts, short ones for trials and for warming up."""
    tokenizer = download(config["target"], config["draft"])

    def encoded(questions: Iterable[Any]) -> Turn:
        chats = (x.prompt for x in questions)
        return [
            tokenizer.encode_chat([{"role": "user", "content": x}] if isinstance(x, str) else x)
            for x in chats
        ]

    def in_turns(prompts: Turn) -> list[Turn]:
        return [prompts[i : i + CLIENTS.value] for i in range(0, len(prompts), CLIENTS.value)]

    timed, wanted = encoded(workload), config["trial_turns"] * CLIENTS.value + 2
    every = encoded(Workload(Path(PROMPTS.value), turns=1))
    others = [x for x in every if x not in timed and len(x) <= config["longest_trial"]]
    if len(others) < wanted:
        raise SpecdecError(f"It needs {wanted} short prompts beyond those to time. Lower --limit.")
    others = others[:: len(others) // wanted][:wanted]
    return in_turns(timed), in_turns(others[2:]), others[:2]


def our_command(config: Mapping[str, Any], width: str, folders: Mapping[str, Path]) -> list[str]:
    weights, target = config["widths"][width], config["target"]
    if "quantize" not in weights:  # All engines then read the same file.
        target = converted(target, weights["gguf"], next(iter(folders.values()), None))
    return specdec_command(
        "serve",
        target=target,
        quantize=weights.get("quantize"),
        draft=config["draft"] or None,
        method=config["method"],
        batch_size=CLIENTS.value if CLIENTS.value > 1 else None,
    )


def their_commands(
    config: Mapping[str, Any], width: str, name: str, folder: Path, context: int
) -> dict[str, list[str]]:
    """By the settings that they differ in."""
    peer, threads = config["peers"][name.removesuffix(".cpp")], thread_count()
    target = converted(config["target"], config["widths"][width]["gguf"], folder)
    draft = converted(config["draft"], "Q8_0", folder) if config["draft"] else ""
    sizes = f"-t {threads} -tb {threads} -np {CLIENTS.value} -c {CLIENTS.value * context}"
    common = [str(folder / "llama-server"), "-m", str(target), *sizes.split()]
    return {
        own: [*common, *(x.format(draft=draft) for x in f"{peer['always']} {own}".split())]
        for own in peer["trials" if CLIENTS.value == 1 else "batch_trials"]
    }


class Race:
    def __init__(self, journal: Journal, warming: Turn, sampling: Mapping[str, Any]) -> None:
        self._journal, self._warming, self._sampling = journal, warming, sampling

    def fastest(
        self, heat: str, commands: Mapping[str, list[str]], turns: list[Turn], limit: int
    ) -> str:
        if len(commands) == 1:
            return next(iter(commands))
        tried = self.run(heat, commands, turns, limit)
        return max(tried, key=lambda name: decoding_speed(tried[name]))

    def run(
        self, heat: str, commands: Mapping[str, list[str]], turns: list[Turn], limit: int
    ) -> Timings:
        """Every server answers a turn before any gets the next, in alternating order."""
        done: Timings = collections.defaultdict(list)
        for entry in self._journal:
            if entry["heat"] == heat:
                done[entry["name"]].append(entry)
        with contextlib.ExitStack() as stack:
            servers = {}
            for name, command in commands.items():
                if len(done[name]) < len(turns):
                    servers[name] = stack.enter_context(running(command))
                    for prompts in (self._warming[:1], self._warming[1:] * CLIENTS.value):
                        self._play(servers[name], prompts, 8)
            for index, prompts in enumerate(turns):
                for name in [*servers][:: -1 if index % 2 else 1]:
                    if len(done[name]) == index:
                        entry = self._play(servers[name], prompts, limit)
                        entry |= {"heat": heat, "name": name, "read": sum(map(len, prompts))}
                        self._journal.append(entry)
                        done[name].append(entry)
        return {name: done[name] for name in commands}

    def _play(self, server: Server, prompts: Turn, limit: int) -> dict[str, Any]:
        """A server is frozen between its turns, so that no idle thread of it can spin."""

        def ask(prompt: list[int]) -> Streamed:
            return server.stream(prompt=prompt, max_tokens=limit, **self._sampling)

        server.process.send_signal(signal.SIGCONT)
        watch = clock.Stopwatch()
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = [*pool.map(ask, prompts)]
        seconds = watch.seconds
        server.process.send_signal(signal.SIGSTOP)
        return {
            "texts": [answer.text for answer in answers],
            "tokens": sum(answer.tokens for answer in answers),
            "first": statistics.mean(answer.first for answer in answers),
            "seconds": seconds,
        }


def decoding_speed(turns: list[dict[str, Any]]) -> float:
    return sum(x["tokens"] for x in turns) / sum(x["seconds"] - x["first"] for x in turns)


def row(name: str, own: list[dict[str, Any]], ours: list[dict[str, Any]]) -> tables.Row:
    """Answers can differ with the weights' format, so a pair counts up to the shorter one's end."""

    def seconds(*pair: dict[str, Any]) -> list[float]:
        shared = min(x["tokens"] for x in pair)
        return [x["first"] + (x["seconds"] - x["first"]) * shared / x["tokens"] for x in pair]

    def texts(turns: list[dict[str, Any]]) -> Iterable[str]:
        return itertools.chain.from_iterable(x["texts"] for x in turns)

    pairs = [seconds(*pair) for pair in zip(own, ours, strict=True)]
    same = [a == b for a, b in zip(texts(own), texts(ours), strict=True)]
    return {
        "engine": name,
        "first token, s": sum(x["first"] for x in own) / len(own),
        "prompt tokens/s": sum(x["read"] for x in own) / sum(x["first"] for x in own),
        "new tokens/s": decoding_speed(own),
        "throughput": sum(x["tokens"] for x in own) / sum(x["seconds"] for x in own),
        "specdec's lead": f"{of_totals(pairs, lambda theirs, mine: theirs / mine):.2f}",
        "same answers": f"{sum(same)}/{len(same)}",
    }


if __name__ == "__main__":
    quick = {"prompts": QUICK_PROMPTS, "limit": 1}
    launch(main, config="peers.py", out="peers.jsonl", quick=quick, required=["prompts"])
