"""Times one whole command, from its launch to its exit, beside llama.cpp's.

python experiments/resources.py --llama=llama.cpp/build/bin --prompts=FILE
"""

import dataclasses
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from absl import flags
from common import tables
from common.commands import download, specdec_command, with_empty_cache
from common.experiment import Experiment
from common.gguf_files import converted
from common.launcher import TINY, launch

from specdec import SpecdecError, clock
from specdec.analysis import Workload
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


@dataclasses.dataclass(frozen=True)
class Run:
    answer: str
    first_token: float
    """Like `whole`, in seconds since the launch."""
    whole: float


def run(variables: Mapping[str, str], command: Sequence[object], echo: str) -> Run:
    """`echo` is what the command prints before its answer."""
    output, first_token, skipped = b"", None, len(echo.encode())
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        watch = clock.Stopwatch()
        with subprocess.Popen(words, env=variables, **streams) as child:
            while chunk := child.stdout.read1():
                output += chunk
                if first_token is None and output[skipped:].strip():
                    first_token = watch.seconds
        whole = watch.seconds
        if child.returncode or first_token is None:
            errors.seek(0)
            raise SpecdecError(f"{words[0]} gave no answer:\n{errors.read()[-2000:]}")
    return Run(output[skipped:].decode(errors="replace").strip(), first_token, whole)


def run_warm(variables: Mapping[str, str], command: Sequence[object], echo: str) -> Run:
    """Runs it twice if it adds to the cache, as a prompt of a new length does."""
    cache = Path(variables["XDG_CACHE_HOME"], "specdec")
    kept, first = set(cache.glob("*/*")), run(variables, command, echo)
    return first if set(cache.glob("*/*")) == kept else run(variables, command, echo)


def our_command(prompt: str) -> list[str]:
    return specdec_command(
        "generate",
        target=TARGET.value,
        quantize=QUANTIZE.value,
        draft=None if RACE_METHOD.value == "plain" else DRAFT.value,
        method=RACE_METHOD.value,
        max_new_tokens=_RACE_TOKENS,
        prompt=prompt,
    )


def llama_commands(tokenizer: Tokenizer, prompt: str) -> dict[str, tuple[list[object], str]]:
    """Each with what it prints before its answer. They get the text of specdec's own ids."""
    if LLAMA.value is None:
        return {}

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


def race() -> Iterator[tables.Row]:
    """One command for each prompt, taking turns. All but the first run find their caches warm."""
    questions = PROMPTS.value and Workload(Path(PROMPTS.value), limit=LIMIT.value, turns=1)
    prompts = [question.prompt for question in questions] if questions else [_PROMPT]
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise SpecdecError(f"The race takes texts, and {PROMPTS.value} has conversations.")
    tokenizer, own = download(TARGET.value, DRAFT.value), f"specdec, {RACE_METHOD.value}"
    turns = [{own: (our_command(x), "")} | llama_commands(tokenizer, x) for x in prompts]
    runs: dict[str, list[Run]] = {name: [] for name in turns[0]}
    with with_empty_cache() as variables:
        # The others' first runs only bring their weights into memory.
        first, *_ = [run(variables, *each) for each in turns[0].values()]
        for commands in turns:
            for name, each in commands.items():
                runs[name].append(run_warm(variables, *each))

    ours = statistics.mean(each.whole for each in runs[own])
    for name, found in (runs | {"specdec, first run": [first]}).items():
        wholes = [each.whole for each in found]
        yield {
            "command": name,
            "tokens": round(statistics.mean(len(tokenizer.encode(each.answer)) for each in found)),
            "first token, s": statistics.mean(each.first_token for each in found),
            "whole, s": statistics.mean(wholes),
            "least": min(wholes),
            "most": max(wholes),
            "specdec's time over it": ours / statistics.mean(wholes),
        }


def main(_: Experiment) -> None:
    print(tables.markdown(list(race())))


if __name__ == "__main__":
    launch(main, quick={"target": TINY, "draft": TINY, "race_method": "plain"})
