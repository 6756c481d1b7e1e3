"""Measures how far each weight format, ours and llama.cpp's, moves a model from float32.

    python experiments/quality.py --prompts=FILE
    python experiments/quality.py --prompts=FILE --only='specdec/int*' --out=ours.jsonl

The float32 model samples an answer to each prompt, and every format then predicts those same
tokens. llama.cpp needs the `peers` extra, but `--quick` leaves it out if it is not installed. The
same command continues an interrupted run.
"""

import dataclasses
import fnmatch
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import app, flags
from common import acceptance, tables
from common.experiment import Experiment, sample
from common.gguf_files import converted
from common.launcher import QUICK_PROMPTS, TINY, launch
from scipy import special

import specdec
from specdec import ops
from specdec.analysis.bench import intervals
from specdec.analysis.bench.journal import Journal
from specdec.storage.environment import environment

# ENGINE/WEIGHTS, or ENGINE/WEIGHTS/KV_CACHE for a KV cache that is not the default. Weights in
# capitals are a GGUF file, which both engines read.
FORMATS = (
    *("specdec/int16", "specdec/int16/float16", "llama.cpp/F16"),
    *("specdec/int8", "specdec/int8/float32", "specdec/Q8_0", "llama.cpp/Q8_0"),
    *("specdec/int4", "specdec/int4/float32", "llama.cpp/Q4_0"),
    *("specdec/Q4_K_M", "llama.cpp/Q4_K_M"),
)
SAMPLING = specdec.Sampling(temperature=1.0)
_QUICK = {"target": TINY, "prompts": QUICK_PROMPTS, "count": 2, "max_new_tokens": 8}

TARGET = flags.DEFINE_string("target", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "The model.")
PROMPTS = flags.DEFINE_string("prompts", None, "A prompt file. First turns are used.")
COUNT = flags.DEFINE_integer("count", 8, "Sample this many prompts.", lower_bound=1)
LONGEST = flags.DEFINE_integer("longest", 160, "A prompt's most characters.", lower_bound=1)
TOKENS = flags.DEFINE_integer("max_new_tokens", 64, "For each answer.", lower_bound=1)
GGUF = flags.DEFINE_string("gguf", None, "Its files, as NAME-{}.gguf. A Llama's can be made.")
ONLY = flags.DEFINE_list("only", "*", "Patterns of the formats to measure, such as */int4.")


@dataclasses.dataclass(frozen=True)
class Answer:
    prompt_tokens: list[int]
    tokens: list[int]


# Gives the next-token distribution at each position of an answer.
Predict = Callable[[Any], np.ndarray]


def chosen_formats(skip_missing: bool) -> list[str]:
    names = [name for name in FORMATS if any(fnmatch.fnmatch(name, each) for each in ONLY.value)]
    if not ops.native_available():  # On XLA, the KV cache's type is no choice.
        names = [name for name in names if name.count("/") == 1]
    made = [] if GGUF.value else fnmatch.filter(names, "specdec/Q*")
    theirs = fnmatch.filter(names, "llama.cpp/*") + made
    if theirs and not importlib.util.find_spec("llama_cpp"):
        if not skip_missing:
            raise specdec.SpecdecError(
                "llama.cpp cannot run. Install the `peers` extra, or pass --only='specdec/int*'."
            )
        print("llama.cpp cannot run, because it is not installed. It is left out.\n")
        names = [name for name in names if name not in theirs]
    if not names:
        raise app.UsageError(f"--only matches none of {', '.join(FORMATS)} that can run.")
    return names


def given_files(name: str) -> str | None:
    """`--gguf`, if that format is read from it."""
    return GGUF.value if name.split("/")[1].isupper() else None


def measured(journal: Journal) -> dict[str, dict[str, Any]]:
    """The stored entries by format, without those of other GGUF files than this run's."""
    return {
        entry["name"]: entry
        for entry in journal
        if "name" in entry and entry.get("gguf") == given_files(entry["name"])
    }


def load_format(name: str, context: int) -> tuple[int, Predict]:
    """The bytes of the weights in that format, and their predictions."""
    engine, kind, *kv_cache = name.split("/")
    is_file, files = kind.isupper(), GGUF.value or TARGET.value
    if engine == "specdec":
        source, quantize = (converted(files, kind), None) if is_file else (TARGET.value, kind)
        model = specdec.load(source, quantize=quantize, kv_cache=next(iter(kv_cache), None))
        return model.nbytes, lambda answer: acceptance.distributions(model, answer, SAMPLING)
    from common.llama_logits import Scorer

    scorer = Scorer(files, kind, context)
    return scorer.nbytes, lambda a: special.softmax(scorer.logits(a.prompt_tokens, a.tokens), 1)


def count_weights(model: Any) -> int:
    """Without the padding of packed matrices. A tied table counts once."""
    leaves = jax.tree.leaves(model.params, is_leaf=lambda leaf: isinstance(leaf, ops.Packed))
    stacks = [leaf.panels.shape[:-3] if isinstance(leaf, ops.Packed) else () for leaf in leaves]
    return sum(math.prod(stack + leaf.shape) for stack, leaf in zip(stacks, leaves, strict=True))


def compare(p: np.ndarray, q: np.ndarray) -> list[float]:
    """The number of positions, the sum of their KL(p || q), and how many share the top token."""
    # At 16 bits, the divergence is no larger than the error of normalizing in float32.
    p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    return [len(p), special.rel_entr(p, q).sum(), float((p.argmax(1) == q.argmax(1)).sum())]


def measure(names: list[str], prompts: list[Any], journal: Journal) -> None:
    # The native kernels widen the checkpoint's weights exactly, and compute in float32.
    model = specdec.load(TARGET.value, dtype=None if ops.native_available() else "float32")
    if not any(journal):
        options = {"max_new_tokens": TOKENS.value, "seed": 0, "batch_size": len(prompts)}
        results = specdec.generate(model, prompts, sampling=SAMPLING, **options)
        journal.append({"answers": [(result.prompt_tokens, result.tokens) for result in results]})
    answers: list[Any] = [Answer(*pair) for pair in next(iter(journal))["answers"]]
    exact = [acceptance.distributions(model, answer, SAMPLING) for answer in answers]
    weights = count_weights(model)
    del model
    context = max(len(answer.prompt_tokens + answer.tokens) for answer in answers)
    for name in names:
        nbytes, predict = load_format(name, context)
        totals = [compare(p, predict(answer)) for p, answer in zip(exact, answers, strict=True)]
        bits = 8 * nbytes / weights
        journal.append({"name": name, "gguf": given_files(name), "bits": bits, "totals": totals})
        print(f"Measured {name}", flush=True)
        del predict


def row(entry: dict[str, Any]) -> tables.Row:
    positions, _, agreeing = np.sum(entry["totals"], axis=0)
    kl = intervals.of_totals(np.array(entry["totals"]), lambda count, total, _: total / count)
    return {
        "format": entry["name"],
        "bits a weight": f"{entry['bits']:.2f}",
        "KL, nats": f"{kl.value:.2e}",
        "95% interval": "" if kl.low is None else f"{kl.low:.2e} to {kl.high:.2e}",
        "top-1 agreement": f"{agreeing / positions:.1%}",
        "positions": int(positions),
    }


def main(experiment: Experiment) -> None:
    names = chosen_formats(experiment.quick)
    workload = sample(PROMPTS.value, COUNT.value, LONGEST.value)
    settings = {"target": TARGET.value, "prompts": workload.digest, "tokens": TOKENS.value}
    with Journal(experiment.out, settings | environment()) as journal:
        stored = measured(journal)
        if missing := [name for name in names if name not in stored]:
            measure(missing, [question.prompt for question in workload], journal)
        entries = measured(journal)
    print(f"\n{TARGET.value} against float32, on {ops.instruction_set()}\n")
    print(tables.markdown([row(entries[name]) for name in names]))


if __name__ == "__main__":
    launch(main, out="quality.jsonl", quick=_QUICK, required=["prompts"])
