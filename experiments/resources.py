"""Times one whole command, from its launch to its exit, beside llama.cpp's.

python experiments/resources.py --llama=llama.cpp/build/bin --prompts=FILE
"""

import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from absl import flags
from common.experiment import Experiment
from common.launcher import TINY, launch
from common.launches import SPECDEC, Launch, with_empty_cache

from specdec import SpecdecError
from specdec.analysis import Workload
from specdec.analysis.bench.tables import render, table
from specdec.checkpoints.hub import find_checkpoint
from specdec.limits import usable_cores
from specdec.text.tokenizer import Tokenizer

TARGET = flags.DEFINE_string("target", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "The model.")
DRAFT = flags.DEFINE_string("draft", "HuggingFaceTB/SmolLM2-135M-Instruct", "Its draft.")
QUANTIZE = flags.DEFINE_string("quantize", "none", "The target's weights.")
PROMPTS = flags.DEFINE_string("prompts", None, "The race's prompt file. By default, one question.")
LIMIT = flags.DEFINE_integer("limit", 6, "The race's most prompts.", lower_bound=1)
RACE_METHOD = flags.DEFINE_string("race_method", "auto", "The method that specdec races with.")
LLAMA = flags.DEFINE_string("llama", None, "The folder of llama.cpp's commands, for the race.")

_PROMPT = "Why is the sky blue?"
_RACE_TOKENS = 64
# As in configs/peers.py. At 16 bits it is BF16, which is faster than F16 with its instructions.
_GGUF = {"int8": "Q8_0", "int4": "Q4_0"}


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


def main(_: Experiment) -> None:
    header, *rows = race()
    print(render(table(header, rows)))


if __name__ == "__main__":
    launch(main, quick={"target": TINY, "draft": TINY, "race_method": "plain"})
