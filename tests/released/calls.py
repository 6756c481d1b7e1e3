"""The calls that wrote the stored files. The tests repeat them, in a copy of those files."""

import dataclasses
from pathlib import Path

import numpy as np

import specdec
from specdec import analysis, drafters, training

PROMPTS = np.random.default_rng(0).integers(3, 100, (10, 5)).tolist()
EXAMPLES = [training.Example(prompt, prompt[::-1], f"{i % 2}") for i, prompt in enumerate(PROMPTS)]
SETTINGS = training.Settings(steps=4, rows=2, length=24, learning_rate=1e-2, checkpoint_every=2)
DOCUMENTS = ["one and two", "two and three"]
BENCH_COMMAND = [
    *("bench", "--target=base", "--prompts=prompts.txt", "--methods=lookup:length=2"),
    *("--max_new_tokens=8", "--out=bench-command"),
]


def load(name="base"):
    """On XLA, so that nothing depends on the native kernels."""
    return specdec.load(name, native=False, dtype="float32")


def objectives(model):
    """Each released objective, by the name of its run's folder."""
    return {
        "tuned": training.NextToken(model, smoothing=0.1),
        "medusa": training.Medusa(model, count=2),
        "eagle": training.Eagle(model),
        "exit": training.ExitClassifier(model, lens=True),
        "consistency": training.Consistency(model),
        "distillation": training.Distillation(model, model, lora=2),
        "layer_skip": training.LayerSkip(model),
        "tuned_lens": training.TunedLens(model),
        "exit_probe": training.ExitProbe(model, draft=model),
        "ponder": training.Ponder(model),
    }


def train(objective, out, **options):
    return training.train(objective, EXAMPLES, out, SETTINGS, **options)


def collect(model, **changes):
    options = {"block": 4, "max_new_tokens": 8, "batch_size": 1, "augment": False} | changes
    return training.collect(model, EXAMPLES, "trajectories", **options)


def record(model):
    return training.record(model, PROMPTS[:2], "recording", [1], max_new_tokens=8, batch_size=1)


def benchmark(model, out, drafter=None, **options):
    methods = {"lookup": drafter or drafters.Lookup(length=2)}
    return analysis.benchmark(model, methods, PROMPTS[:2], max_new_tokens=8, out=out, **options)


def benchmark_in_batches(model, out):
    """Mixed categories, two turns and references. Commit bb40238 wrote bench-batches/ with this,
    and d96025a bench-judged/. The report.csv in each is that commit's too."""
    methods = {"draft": drafters.DraftModel(model, length=2), "lookup": drafters.Lookup(length=2)}
    prompts = Path("batches.jsonl")
    return analysis.benchmark(model, methods, prompts, max_new_tokens=8, batch_size=2, out=out)


def generate(model, drafter=None):
    return specdec.generate(model, PROMPTS[0], drafter=drafter, max_new_tokens=8, seed=0)


def summary(trajectories):
    names = ("answer", "starts", "states", "reference")
    return [[dataclasses.asdict(each)[name] for name in names] for each in trajectories]
