"""A Consistency LLM from scratch, on a synthetic text-to-SQL task. See docs/cllm.md.

python experiments/cllm.py --out=DIR [--further] [--quick]
"""

from collections.abc import Sequence
from typing import Any

from absl import flags
from common import synthetic_sql
from common.cllm_runs import CllmRuns, Entry
from common.experiment import Experiment
from common.launcher import launch
from ml_collections import ConfigDict

import specdec
from specdec import drafters, training
from specdec.models import TransformerConfig

_FURTHER = flags.DEFINE_bool("further", False, "Also run the ablations and the other drafters.")

Examples = Sequence[training.Example]


def tuned(config: ConfigDict, rounds: int | None = None, temperature: float = 0.0) -> Entry:
    """The model after some rounds, or after all, with Jacobi decoding."""
    runs = tuple(each["name"] for each in config.rounds[:rounds])
    return Entry(("base", *runs)[-1], drafters.Jacobi(config.block), temperature, runs=runs)


def headline(cllms: CllmRuns, config: ConfigDict) -> None:
    entries = {"base, plain": Entry("base"), "base, Jacobi": tuned(config, 0)}
    entries |= {f"after round {n}": tuned(config, n) for n in range(1, len(config.rounds))}
    entries["CLLM"] = tuned(config)
    title = f"Synthetic text to SQL, {config.prompts[config.score_on]} unseen schemas"
    cllms.show(title, entries, "base", ["cost"])
    base, tuning = (cllms.spent("cpu_seconds", *runs) for runs in (["base"], tuned(config).runs))
    print(f"The base model took {base:.0f} CPU seconds, and tuning {tuning:.0f}.\n")


def sweeps(cllms: CllmRuns, config: ConfigDict) -> None:
    blocks = {f"block {n}": Entry("cllm", drafters.Jacobi(n)) for n in config.further.blocks}
    cllms.show("Block size", blocks, "base")
    temperatures = {
        f"{label}, {temperature}": tuned(config, rounds, temperature)
        for temperature in config.further.temperatures
        for label, rounds in (("base", 0), ("CLLM", None))
    }
    cllms.show("Temperature", temperatures, "base")
    whole = drafters.Jacobi(config.block, sliding=False)
    effects = {"base": Entry("base", whole), "CLLM": Entry("cllm", whole)}
    cllms.show("Whole blocks, before and after", effects, also=("fast_forwarded", "stationary"))


def other_drafters(cllms: CllmRuns, config: ConfigDict, examples: Examples) -> None:
    """Drafters for the unchanged base model."""
    base, depth = cllms.trainable("base"), config.block - 1
    sizes = TransformerConfig(base.vocab_size, **config.further.draft)
    student = training.fresh_model(sizes, base.info)
    objectives = {
        "further/medusa": training.Medusa(base, count=depth),
        "further/eagle": training.Eagle(base),
        "further/draft": training.Distillation(student, base),
    }
    for name, objective in objectives.items():
        cllms.experiment.train(name, objective, examples, **config.further.trainer)
    medusa, eagle, draft = map(cllms.load, objectives)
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
    cllms.show(f"Methods, each with {depth} draft tokens per pass", entries, "base", extras)


def ablations(cllms: CllmRuns, config: ConfigDict, trajectories: Examples) -> None:
    """The first round again, with one thing changed each time."""
    base, first, usual = cllms.trainable("base"), config.rounds[0], tuned(config, 1)

    def changed(name: str, data: Examples, temperature: float = 0.0, **options: Any) -> Entry:
        objective, run = training.Consistency(base, **first["options"] | options), f"further/{name}"
        cllms.experiment.train(run, objective, data, **first["trainer"])
        return Entry(run, usual.drafter, temperature, runs=(run,))

    losses = {
        "global": usual,
        "local": changed("local", trajectories, teacher="local"),
        "global alone": changed("global-alone", trajectories, next_token=0),
        "local alone": changed("local-alone", trajectories, teacher="local", next_token=0),
    }
    cllms.show("One round: with the next-token loss, and alone", losses, "base")
    amounts = {f"{n} prompts": changed(f"data-{n}", trajectories[:n]) for n in config.further.data}
    amounts[f"{len(trajectories)} prompts"] = usual
    cllms.show("One round: amount of data, at equal steps", amounts, "base", ["cost"])

    hot = config.further.hot
    options = first["collect"] | {"sampling": specdec.Sampling(temperature=hot)}
    sampled = cllms.collect("further/sampled-trajectories", "base", trajectories, **options)
    entries = {"base": tuned(config, 0, hot), "greedy states": tuned(config, 1, hot)}
    entries["sampled states"] = changed("sampled", sampled, hot)
    cllms.show(f"One round: decoding at temperature {hot}", entries, "base")


def main(experiment: Experiment) -> None:
    config = experiment.config
    pairs = synthetic_sql.splits(**config.prompts)
    cllms = CllmRuns(experiment, pairs[config.score_on])
    info = synthetic_sql.model_info()
    sizes = TransformerConfig(len(info.tokenizer.vocabulary), **config.model)
    fresh = training.fresh_model(sizes, info)
    examples = training.encode_pairs(fresh, pairs["train"])
    experiment.train("base", training.NextToken(fresh), examples, **config.base)
    cllms.write_test()
    trajectories = cllms.tune("base", examples, config.rounds)
    headline(cllms, config)
    if _FURTHER.value:
        sweeps(cllms, config)
        other_drafters(cllms, config, examples)
        ablations(cllms, config, trajectories[0])
    cllms.write_report()


if __name__ == "__main__":
    launch(main, config="cllm.py", out="cllm")
