"""Measures start-up time, memory, the cost of each width, and the cost of a long context.

python experiments/resources.py
python experiments/resources.py --parts=race --llama=llama.cpp/build/bin --prompts=FILE
python experiments/resources.py --parts=contexts --context_methods=plain,draft
"""

import shutil
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from absl import flags
from common.experiment import Experiment, load
from common.launcher import TINY, define_parts, launch
from common.launches import SPECDEC, Launch, with_empty_cache

from specdec import SpecdecError, clock
from specdec.analysis import Workload
from specdec.analysis.bench import timing
from specdec.analysis.bench.tables import render, table
from specdec.checkpoints.hub import find_checkpoint
from specdec.limits import usable_cores
from specdec.methods.setups import Setup
from specdec.runtime import jobs
from specdec.text.tokenizer import Tokenizer

TARGET = flags.DEFINE_string("target", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "The model.")
DRAFT = flags.DEFINE_string("draft", "HuggingFaceTB/SmolLM2-135M-Instruct", "Its draft.")
QUANTIZE = flags.DEFINE_string("quantize", "none", "The target's weights.")
METHODS = flags.DEFINE_list("methods", "plain,draft,auto", "Those whose start is timed.")
CONTEXTS = flags.DEFINE_list("contexts", "200,1000,4000", "Prompt lengths, in tokens.")
CONTEXT_METHODS = flags.DEFINE_list("context_methods", "plain", "Those run at these lengths.")
PROMPTS = flags.DEFINE_string("prompts", None, "The race's prompt file. By default, one question.")
LIMIT = flags.DEFINE_integer("limit", 6, "The race's most prompts.", lower_bound=1)
RACE_METHOD = flags.DEFINE_string("race_method", "auto", "The method that specdec races with.")
LLAMA = flags.DEFINE_string("llama", None, "The folder of llama.cpp's commands, for the race.")

_PROMPT = "Why is the sky blue?"
_NEW_TOKENS = 16
_RACE_TOKENS = 64
# As in configs/peers.py. At 16 bits it is BF16, which is faster than F16 with its instructions.
_GGUF = {"int8": "Q8_0", "int4": "Q4_0"}
_QUICK = {
    "target": TINY,
    "draft": TINY,
    "methods": "draft",
    "race_method": "plain",
    "contexts": "24",
}


def setup_of(method: str) -> Setup:
    drafts = () if method == "plain" else (DRAFT.value,)
    return Setup(
        TARGET.value,
        quantize=QUANTIZE.value,
        draft=drafts,
        method=method,
        max_new_tokens=_NEW_TOKENS,
    )


def job_of(method: str, prompt: str | list[int]) -> jobs.Job:
    setup = setup_of(method)
    target = setup.load_target(load)
    options = setup.options(target, setup.load_drafts(load))
    return next(jobs.plan(target, [prompt], eos_ids=(), **options))


def command_of(method: str, prompt: str, tokens: int) -> list[str]:
    drafts = [] if method == "plain" else [f"--draft={DRAFT.value}"]
    models = [f"--target={TARGET.value}", f"--quantize={QUANTIZE.value}", *drafts]
    flagged = [f"--method={method}", f"--max_new_tokens={tokens}", f"--prompt={prompt}"]
    return [*SPECDEC, *models, *flagged]


def llama_commands(tokenizer: Tokenizer, prompt: str) -> dict[str, tuple[list[object], str]]:
    """Each with what it prints before its answer. They get the text of specdec's own ids."""
    if LLAMA.value is None:
        return {}
    from engines.gguf_files import converted

    def found(name: str) -> str:
        if (path := shutil.which(name, path=LLAMA.value)) is None:
            raise SpecdecError(f"{LLAMA.value} has no {name}. Build that target of llama.cpp.")
        return path

    ids = tokenizer.encode_chat([{"role": "user", "content": prompt}])
    text = tokenizer.decode(ids, skip_special_tokens=False)
    # By default it would allocate the model's whole context, and begin with trial runs.
    shared = ["--ctx-size", len(ids) + 2 * _RACE_TOKENS, "--fit", "off"]
    shared += ["--threads", len(usable_cores()), "--temp", 0, "--predict", _RACE_TOKENS]
    shared += ["--no-escape", "--prompt", text]
    shared += ["--model", converted(TARGET.value, _GGUF.get(QUANTIZE.value, "BF16"))]
    plain = [found("llama-completion"), *shared, "--no-warmup"]
    plain += ["--no-conversation", "--no-display-prompt"]
    drafting = [found("llama-speculative-simple"), *shared, "--spec-type", "draft-simple"]
    drafting += ["--spec-draft-n-max", 5, "--spec-draft-p-min", 0.3]
    drafting += ["--spec-draft-model", converted(DRAFT.value, "Q8_0")]
    return {"llama.cpp, plain": (plain, ""), "llama.cpp, draft": (drafting, f"\n\n{text}")}


def race() -> Iterator[list[str]]:
    """One command for each prompt, taking turns. All but the first run find their caches warm."""
    questions = PROMPTS.value and Workload(Path(PROMPTS.value), limit=LIMIT.value, turns=1)
    prompts = [question.prompt for question in questions] if questions else [_PROMPT]
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise SpecdecError(f"The race takes texts, and {PROMPTS.value} has conversations.")
    # Downloads are not timed.
    find_checkpoint(DRAFT.value, None, vet=str)
    tokenizer = Tokenizer.from_folder(find_checkpoint(TARGET.value, None, vet=str))
    own = f"specdec, {RACE_METHOD.value}"
    turns = [
        {own: (command_of(RACE_METHOD.value, prompt, _RACE_TOKENS), "")}
        | llama_commands(tokenizer, prompt)
        for prompt in prompts
    ]
    runs: dict[str, list[Launch]] = {name: [] for name in turns[0]}
    with with_empty_cache() as launcher:
        # The others' first runs only bring their weights into memory.
        first, *_ = [launcher.run(*each) for each in turns[0].values()]
        for commands in turns:
            for name, each in commands.items():
                runs[name].append(launcher.run_warm(*each))

    yield ["command", "tokens", "first token s", "whole s", "least", "most", "specdec's time / it"]
    ours = statistics.mean(run.whole for run in runs[own])
    for name, launches in (runs | {"specdec, first run": [first]}).items():
        tokens = statistics.mean(len(tokenizer.encode(run.answer)) for run in launches)
        wholes = [run.whole for run in launches]
        whole = statistics.mean(wholes)
        seconds = (
            statistics.mean(run.first_token for run in launches),
            whole,
            min(wholes),
            max(wholes),
        )
        yield [name, f"{tokens:.0f}", *(f"{x:.1f}" for x in seconds), f"{ours / whole:.2f}"]


def start() -> Iterator[list[str]]:
    yield [
        "method",
        "first run s",
        "second run s",
        "peak GB",
        "weights + KV caches GB",
        "excess GB",
    ]
    # All of them before this process loads a model: a child's peak starts at its parent's size.
    runs = {}
    for method in METHODS.value:
        with with_empty_cache() as launcher:
            runs[method] = [
                launcher.run(command_of(method, _PROMPT, _NEW_TOKENS)) for _ in range(2)
            ]
    for method, (first, second) in runs.items():
        job, peak = job_of(method, _PROMPT), second.peak_bytes
        needed = timing.weight_bytes(job.decoder) + job.nbytes
        sizes = (f"{size / 1e9:.2f}" for size in (peak, needed, peak - needed))
        yield [method, f"{first.first_token:.1f}", f"{second.first_token:.1f}", *sizes]


def widths() -> Iterator[list[str]]:
    yield ["tokens in a forward pass", "ms", "against one token"]
    (seconds,) = timing.pass_seconds([(setup_of("plain").load_target(load), 16)], 1)
    for width in (1, 2, 4, 6, 8, 12, 16):
        taken = seconds[width - 1]
        yield [str(width), f"{taken * 1e3:.1f}", f"{taken / seconds[0]:.2f}"]


def contexts() -> Iterator[list[str]]:
    yield ["method", "context", "prefill tokens/s", "ms per round", "KV caches GB", "the rest GB"]
    text = setup_of("plain").load_target(load).info.tokenizer.encode(_PROMPT)
    for method in CONTEXT_METHODS.value:
        for length in map(int, CONTEXTS.value):
            job = job_of(method, (text * length)[:length])
            job.warm_up()
            prefill, rounds = clock.timed(job.start)[1], []
            caches, resident = job.nbytes, 0
            while not job.finished:
                resident = max(resident, psutil.Process().memory_info().rss)
                rounds.append(clock.timed(job.advance, 1)[1])
            typical = sorted(rounds)[len(rounds) // 2]
            sizes = (f"{size / 1e9:.2f}" for size in (caches, resident - caches))
            yield [method, str(length), f"{length / prefill:.0f}", f"{typical * 1e3:.1f}", *sizes]


_PARTS: dict[str, Callable[[], Iterator[list[str]]]] = {
    "race": race,
    "start": start,
    "widths": widths,
    "contexts": contexts,
}
PARTS = define_parts(_PARTS)


def main(_: Experiment) -> None:
    for name, part in _PARTS.items():
        if name in PARTS.value:
            header, *rows = part()
            print(render(table(header, rows)), end="\n\n", flush=True)


if __name__ == "__main__":
    launch(main, quick=_QUICK)
