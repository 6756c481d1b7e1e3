"""Races plain decoding against llama.cpp's on one GGUF file, and compares the weights' memory.

    python experiments/gguf_speed.py
    python experiments/gguf_speed.py --target=FILE.gguf

A Llama checkpoint is first converted to `--type`. llama.cpp needs the `peers` extra. Without it,
only specdec is timed.
"""

import importlib.util
import json

from absl import flags
from common.experiment import Experiment
from common.launcher import TINY, launch
from engines.gguf_files import converted

import specdec
from specdec import clock
from specdec.limits import thread_count

TARGET = flags.DEFINE_string("target", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "A model or file.")
TYPE = flags.DEFINE_string("type", "Q4_K_M", "The GGUF type that a model is converted to.")
TOKENS = flags.DEFINE_integer("max_new_tokens", 48, "For each turn.", lower_bound=2)
REPEATS = flags.DEFINE_integer("repeats", 7, "Each engine's turns.", lower_bound=1)
_QUICK = {"target": TINY, "type": "F16", "max_new_tokens": 4, "repeats": 1}
_PROMPT = [5, 6]  # So short that reading it costs about one step.


def main(_: Experiment) -> None:
    path = converted(TARGET.value, TYPE.value)
    model, size = specdec.load(path), path.stat().st_size
    print(f"Weights    {model.nbytes / 1e6:,.1f} MB, {model.nbytes / size:.2f} x the file")

    def ours() -> None:
        specdec.generate(model, _PROMPT, max_new_tokens=TOKENS.value, eos_ids=())

    trials = {"specdec": lambda: clock.timed(ours)[1]}
    if importlib.util.find_spec("llama_cpp"):
        from engines.llama import Context

        threads = dict.fromkeys(("n_threads", "n_threads_batch"), thread_count())
        options = json.dumps(threads | {"flash_attn": True})
        context = Context(str(path), TYPE.value, options, len(_PROMPT) + TOKENS.value)

        def theirs() -> None:
            context.forget()
            context.draft(_PROMPT, TOKENS.value, confidence=0, drops=False)

        trials["llama.cpp"] = lambda: clock.timed(theirs)[1]
    seconds = clock.medians(trials, REPEATS.value)
    for name, taken in seconds.items():
        share = taken / seconds["specdec"]
        print(f"{name:<10} {TOKENS.value / taken:.1f} tokens/s; specdec is {share:.2f} x as fast")


if __name__ == "__main__":
    launch(main, quick=_QUICK)
