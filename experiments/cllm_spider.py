"""A Consistency LLM from SmolLM2-135M-Instruct, on Spider. See docs/cllm.md.

python experiments/cllm_spider.py --data=spider_dev.jsonl --out=DIR
python experiments/cllm_spider.py --quick --out=DIR
"""

import dataclasses
import json
import random
from pathlib import Path

from absl import flags
from common import synthetic_sql
from common.cllm_runs import CllmRuns, Entry
from common.experiment import Experiment
from common.launcher import launch
from ml_collections import ConfigDict

import specdec
from specdec import drafters, training
from specdec.models import Transformer, TransformerConfig

_DATA = flags.DEFINE_string("data", None, "Records with db_id, schema, question and query.")


def split(path: str | Path, config: ConfigDict) -> tuple[list[training.Pair], list[training.Pair]]:
    """Training and test pairs. Databases are held out at even steps, in the order of names."""
    pairs = training.read_pairs(path, prompt=config.prompt, answer="{query}", group="{db_id}")
    pairs = [dataclasses.replace(pair, answer=" ".join(pair.answer.split())) for pair in pairs]
    step = config.held_out_every
    held_out = sorted({pair.group for pair in pairs})[step - 1 :: step]
    if not held_out:
        raise specdec.SpecdecError(f"{path} needs at least {step} databases. Add some.")
    test = [pair for pair in pairs if pair.group in held_out]
    return [pair for pair in pairs if pair.group not in held_out], test


def stand_ins(config: ConfigDict, out: Path) -> tuple[Transformer, Path]:
    """A fresh model and synthetic records, for a check that needs no download."""
    records = [
        {"db_id": p.group, "schema": p.group, "question": p.prompt, "query": p.answer}
        for p in synthetic_sql.pairs(config.stand_in.prompts, seed=0)
    ]
    out.mkdir(parents=True, exist_ok=True)
    (path := out / "stand-in.json").write_text(json.dumps(records), "utf-8")
    info = synthetic_sql.model_info()
    sizes = TransformerConfig(len(info.tokenizer.vocabulary), **config.stand_in.model)
    return training.fresh_model(sizes, info), path


def main(experiment: Experiment) -> None:
    config = experiment.config
    if config.stand_in.prompts:
        model, data = stand_ins(config, experiment.out)
    elif data := _DATA.value:
        model = specdec.load(config.model, native=False, dtype="float32")
    else:
        raise specdec.SpecdecError("Name Spider's records with --data, or try --quick.")
    pairs, test = split(data, config)
    cllms = CllmRuns(experiment, test)
    examples = training.encode_pairs(model, pairs)
    objective = training.NextToken(model, lora=config.lora)
    experiment.train("base", objective, examples, **config.base)
    cllms.write_test()

    # A long schema would leave little of its row for states.
    examples = [example for example in examples if len(example.prompt) <= config.longest_tuned]
    random.Random(0).shuffle(examples)
    cllms.tune("base", examples, config.rounds)

    jacobi, runs = drafters.Jacobi(config.block), tuple(each["name"] for each in config.rounds)
    labels = ["fine-tuned", *(f"after round {n}" for n in range(1, len(runs))), "CLLM"]
    models = enumerate(zip(labels, ("base", *runs), strict=True))
    entries = {label: Entry(model, jacobi, runs=runs[:n]) for n, (label, model) in models}
    task = "Stand-in data" if config.stand_in.prompts else "Spider"
    rows = cllms.show(f"{task}, {len(test)} questions on unseen databases", entries, "base")
    ratio, sound = (
        rows["CLLM"][name] / rows["fine-tuned"]["tokens_per_pass"]
        for name in ("tokens_per_pass", "without_loops")
    )
    print(
        f"The CLLM has {ratio:.2f} times the acceptance length, "
        f"or {sound:.2f} without its repetitive answers."
    )
    cllms.write_report()


if __name__ == "__main__":
    launch(main, config="cllm_spider.py", out="cllm_spider")
