"""A Consistency LLM from nothing, on a synthetic text-to-SQL task. See docs/cllm.md.

python experiments/cllm.py --out=DIR [--further] [--quick]
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import synthetic_sql
from absl import flags
from ml_collections import ConfigDict
from scoreboard import Entry, Scoreboard, launch

import specdec
from specdec import drafters, training
from specdec.models import TransformerConfig

_FURTHER = flags.DEFINE_bool("further", False, "Also run the ablations and the other drafters.")

Examples = Sequence[training.Example]


def tuned(config: ConfigDict, rounds: int | None = None, temperature: float = 0.0) -> Entry:
    """The model after some rounds, or after all, with Jacobi decoding."""
    runs = tuple(each["name"] for each in config.rounds[:rounds])
    return Entry(("base", *runs)[-1], drafters.Jacobi(config.block), temperature, runs=runs)


def headline(board: Scoreboard, config: ConfigDict) -> None:
    entries = {"base, plain": Entry("base"), "base, Jacobi": tuned(config, 0)}
    entries |= {f"after round {n}": tuned(config, n) for n in range(1, len(config.rounds))}
    entries["CLLM"] = tuned(config)
    title = f"Synthetic text to SQL, {config.prompts[config.score_on]} unseen schemas"
    board.show(title, entries, "base", ["cost"])
    base, tuning = (board.spent("cpu_seconds", *runs) for runs in (["base"], tuned(config).runs))
    print(f"The base model took {base:.0f} CPU seconds, and tuning {tuning:.0f}.\n")


def sweeps(board: Scoreboard, config: ConfigDict) -> None:
    blocks = {f"block {n}": Entry("cllm", drafters.Jacobi(n)) for n in config.further.blocks}
    board.show("Block size", blocks, "base")
    temperatures = {
        f"{label}, {temperature}": tuned(config, rounds, temperature)
        for temperature in config.further.temperatures
        for label, rounds in (("base", 0), ("CLLM", None))
    }
    board.show("Temperature", temperatures, "base")
    whole = drafters.Jacobi(config.block, sliding=False)
    effects = {"base": Entry("base", whole), "CLLM": Entry("cllm", whole)}
    board.show("Whole blocks, before and after", effects, also=("fast_forwarded", "stationary"))


def rivals(board: Scoreboard, config: ConfigDict, examples: Examples) -> None:
    """Drafters for the unchanged base model."""
    base, depth = board.trainable("base"), config.block - 1
    sizes = TransformerConfig(base.vocab_size, **config.further.draft)
    student = training.fresh_model(sizes, base.info)
    objectives = {
        "further/medusa": training.Medusa(base, count=depth),
        "further/eagle": training.Eagle(base),
        "further/draft": training.Distillation(student, base),
    }
    for name, objective in objectives.items():
        board.train(name, objective, examples, training.Settings(**config.further.trainer))
    medusa, eagle, draft = map(board.load, objectives)
    trained = {
        "Medusa": (drafters.Medusa(medusa, nodes=depth, length=depth), medusa.size),
        "EAGLE": (drafters.Eagle(eagle, nodes=depth, length=depth), eagle.size),
        "distilled draft": (drafters.DraftModel(draft, depth), student.nbytes // 4),
    }
    entries = {"CLLM": tuned(config)}
    for run, (label, (drafter, size)) in zip(objectives, trained.items(), strict=True):
        entries[label] = Entry("base", drafter, extra_parameters=size, runs=(run,))
    entries["lookup"] = Entry("base", drafters.Lookup(length=depth))
    entries["plain Jacobi"] = tuned(config, 0)
    extras = ("cost", "extra_parameters", "extra_megabytes")
    board.show(f"Methods, each with {depth} guesses a pass", entries, "base", extras)


def ablations(board: Scoreboard, config: ConfigDict, trajectories: Examples) -> None:
    """The first round again, with one thing changed each time."""
    base, first, usual = board.trainable("base"), config.rounds[0], tuned(config, 1)

    def changed(name: str, data: Examples, temperature: float = 0.0, **options: Any) -> Entry:
        objective, run = training.Consistency(base, **first["options"] | options), f"further/{name}"
        board.train(run, objective, data, training.Settings(**first["trainer"]))
        return Entry(run, usual.drafter, temperature, runs=(run,))

    losses = {
        "global": usual,
        "local": changed("local", trajectories, teacher="local"),
        "global alone": changed("global-alone", trajectories, next_token=0),
        "local alone": changed("local-alone", trajectories, teacher="local", next_token=0),
    }
    board.show("One round: with the next-token loss, and alone", losses, "base")
    amounts = {f"{n} prompts": changed(f"data-{n}", trajectories[:n]) for n in config.further.data}
    amounts[f"{len(trajectories)} prompts"] = usual
    board.show("One round: amount of data, at equal steps", amounts, "base", ["cost"])

    hot = config.further.hot
    options = first["collect"] | {"sampling": specdec.Sampling(temperature=hot)}
    sampled = board.collect("further/sampled-trajectories", "base", trajectories, **options)
    entries = {"base": tuned(config, 0, hot), "greedy states": tuned(config, 1, hot)}
    entries["sampled states"] = changed("sampled", sampled, hot)
    board.show(f"One round: decoding at temperature {hot}", entries, "base")


def run(config: ConfigDict, out: Path) -> None:
    pairs = synthetic_sql.splits(**config.prompts)
    board = Scoreboard(out, pairs[config.score_on], config.max_new_tokens, config.timed)
    info = synthetic_sql.model_info()
    sizes = TransformerConfig(len(info.tokenizer.vocabulary), **config.model)
    fresh = training.fresh_model(sizes, info)
    examples = training.encode_pairs(fresh, pairs["train"])
    board.train("base", training.NextToken(fresh), examples, training.Settings(**config.base))
    board.write_test()
    trajectories = board.tune("base", examples, config.rounds)
    headline(board, config)
    if _FURTHER.value:
        sweeps(board, config)
        rivals(board, config, examples)
        ablations(board, config, trajectories[0])
    board.write_report()


if __name__ == "__main__":
    launch(run, "cllm.py")
