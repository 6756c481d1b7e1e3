"""A Consistency LLM from nothing, on a synthetic text-to-SQL task. See docs/cllm.md.

python experiments/cllm.py --out=DIR [--further]
"""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import synthetic_sql
from absl import app, flags, logging
from scoreboard import Entry, Scoreboard

import specdec
from specdec import drafters, training
from specdec.models import TransformerConfig
from specdec.training import Settings

_OUT = flags.DEFINE_string(
    "out", None, "The folder for all runs. The same one resumes.", required=True
)
_FURTHER = flags.DEFINE_bool("further", False, "Also run the ablations and the other drafters.")
_TIMED = flags.DEFINE_integer("timed", 200, "How many test prompts are timed.", lower_bound=0)

_TRAIN_PROMPTS, _TUNING_PROMPTS, _TEST_PROMPTS = 10_000, 1_024, 400
_BLOCK, _LONGEST_ANSWER, _HOT = 8, 64, 1.5
_SIZES = {"heads": 4, "kv_heads": 4, "max_context": 128, "tied_head": True}
_BASE = {"width": 192, "layers": 5, "head_dim": 48, "mlp_width": 512} | _SIZES
_DRAFT = {"width": 96, "layers": 2, "head_dim": 24, "mlp_width": 256} | _SIZES

_PRETRAINING = Settings(
    steps=300,
    rows=12,
    length=160,
    optimizer="muon",
    learning_rate=3e-3,
    warmup=0.05,
    weight_decay=0.05,
)
_FIRST_ROUND = Settings(steps=160, rows=12, length=128, optimizer="muon", learning_rate=1.5e-3)
_SECOND_ROUND = Settings(steps=320, rows=10, length=144, optimizer="muon", learning_rate=2e-3)
_ABLATION = Settings(steps=40, rows=8, length=128, optimizer="muon", learning_rate=1.5e-3)
_DRAFTING = dataclasses.replace(_PRETRAINING, steps=100, rows=8, weight_decay=0, learning_rate=1e-2)

_JACOBI = drafters.Jacobi(_BLOCK)


def headline(board: Scoreboard, pairs: Sequence[training.Pair]) -> list[training.Trajectory]:
    info = synthetic_sql.model_info()
    config = TransformerConfig(vocab_size=len(info.tokenizer.vocabulary), **_BASE)
    fresh = training.fresh_model(config, info)
    examples = training.encode_pairs(fresh, pairs)
    base = board.train("base", training.NextToken(fresh), examples, _PRETRAINING)
    board.write_test()

    trajectories = board.collect(
        "trajectories", "base", examples[:_TUNING_PROMPTS], block=_BLOCK, sliding=True
    )
    objective = training.Consistency(board.trainable("base"), states=2)
    first = board.train("first-round", objective, trajectories, _FIRST_ROUND)
    # A tuned model guesses differently, so a second round learns from the states that it meets.
    unseen = examples[_TUNING_PROMPTS : 3 * _TUNING_PROMPTS]
    own = board.collect("second-trajectories", "first-round", unseen, block=_BLOCK, sliding=True)
    objective = training.Consistency(
        board.trainable("first-round"), next_token=3, labels="reference", states=4
    )
    second = board.train("cllm", objective, own, _SECOND_ROUND)
    tuning = {name: first[name] + second[name] for name in ("tokens", "cpu_seconds")}
    entries = {
        "base, plain": Entry("base"),
        "base, Jacobi": Entry("base", _JACOBI),
        "first round, Jacobi": Entry("first-round", _JACOBI),
        "CLLM, Jacobi": Entry("cllm", _JACOBI),
    }
    board.show(f"Synthetic text to SQL, {_TEST_PROMPTS} unseen schemas", entries, "base")
    shares = (
        f"{tuning[name] / base[name]:.0%} of its {name}" for name in ("tokens", "cpu_seconds")
    )
    print(f"The base model saw {base['tokens']:,} tokens. Tuning took {' and '.join(shares)}.\n")
    return trajectories


def ablations(board: Scoreboard, trajectories: Sequence[training.Trajectory]) -> None:
    """Short runs from the base model, which differ from the first in one thing each."""
    base = board.trainable("base")

    def tuned(name: str, data: Sequence[training.Trajectory], **options: object) -> Entry:
        objective = training.Consistency(base, states=2, **options)
        board.train(f"further/{name}", objective, data, _ABLATION)
        return Entry(f"further/{name}", _JACOBI)

    usual = tuned("global", trajectories)
    losses = {
        "global": usual,
        "local": tuned("local", trajectories, teacher="local"),
        "global alone": tuned("global-alone", trajectories, next_token=0),
        "local alone": tuned("local-alone", trajectories, teacher="local", next_token=0),
    }
    board.show("Losses, with and without the next-token loss", losses, "base")
    amounts = {f"{n} prompts": tuned(f"data-{n}", trajectories[:n]) for n in (16, 64, 256)}
    board.show("Amount of data, at equal steps", amounts | {"no prompt twice": usual}, "base")

    sampled = board.collect(
        "further/sampled-trajectories",
        "base",
        trajectories[: _TUNING_PROMPTS // 2],
        block=_BLOCK,
        sliding=True,
        sampling=specdec.Sampling(temperature=_HOT),
    )
    models = {"base": "base", "short, greedy": usual.model}
    models["short, sampled"] = tuned("sampled", sampled).model
    entries = {label: Entry(model, _JACOBI, _HOT) for label, model in models.items()}
    board.show(f"Greedy and sampled trajectories, at temperature {_HOT}", entries, "base")


def sweeps(board: Scoreboard) -> None:
    blocks = {f"block {n}": Entry("cllm", drafters.Jacobi(n)) for n in (2, 4, 8, 16, 32)}
    board.show("Block size", blocks, "base")
    temperatures = {
        f"{model}, {temperature}": Entry(model, _JACOBI, temperature)
        for temperature in (0.5, 1.0, _HOT)
        for model in ("base", "cllm")
    }
    board.show("Temperature", temperatures, "base")
    whole = drafters.Jacobi(_BLOCK, sliding=False)
    effects = {model: Entry(model, whole) for model in ("base", "cllm")}
    board.show("Whole blocks, before and after", effects, also=("fast_forwarded", "stationary"))


def rivals(board: Scoreboard, answers: Sequence[training.Example]) -> None:
    """Drafters for the unchanged base model, trained on its own answers."""
    base, depth = board.trainable("base"), _BLOCK - 1
    student = training.fresh_model(TransformerConfig(base.vocab_size, **_DRAFT), base.info)
    objectives = {
        "medusa": training.Medusa(base, count=depth),
        "eagle": training.Eagle(base),
        "draft": training.Distillation(student, base),
    }
    for name, objective in objectives.items():
        board.train(f"further/{name}", objective, answers, _DRAFTING)
    medusa, eagle, draft = (board.load(f"further/{name}") for name in objectives)
    entries = {
        "CLLM": Entry("cllm", _JACOBI),
        "Medusa": Entry("base", drafters.Medusa(medusa, length=depth), 0.0, medusa.size),
        "EAGLE": Entry("base", drafters.Eagle(eagle, length=depth), 0.0, eagle.size),
        "distilled draft": Entry(
            "base", drafters.DraftModel(draft, depth), 0.0, student.nbytes // 4
        ),
        "lookup": Entry("base", drafters.Lookup(length=depth)),
        "plain Jacobi": Entry("base", _JACOBI),
    }
    extras = ("extra_parameters", "extra_megabytes")
    board.show(f"Methods, each with {depth} guesses a pass", entries, "base", extras)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    specdec.cache_compilations()
    test = synthetic_sql.pairs(_TEST_PROMPTS, seed=1)
    pairs = synthetic_sql.pairs(_TRAIN_PROMPTS, 0, unlike=frozenset(pair.group for pair in test))
    board = Scoreboard(Path(_OUT.value), test, _LONGEST_ANSWER, _TIMED.value)
    try:
        trajectories = headline(board, pairs)
        if _FURTHER.value:
            sweeps(board)
            rivals(board, trajectories)
            ablations(board, trajectories)
    except specdec.SpecdecError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    app.run(main)
