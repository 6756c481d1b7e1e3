"""A Consistency LLM from SmolLM2-135M-Instruct, on Spider. See docs/cllm.md.

python experiments/cllm_spider.py --data=spider_dev.jsonl --out=DIR
"""

import dataclasses
import random
import sys
from pathlib import Path

from absl import app, flags, logging
from scoreboard import Entry, Scoreboard

import specdec
from specdec import drafters, training

_DATA = flags.DEFINE_string(
    "data", None, "Records with db_id, schema, question and query.", required=True
)
_OUT = flags.DEFINE_string(
    "out", None, "The folder for all runs. The same one resumes.", required=True
)
_MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "The model to tune.")
_BASE_STEPS = flags.DEFINE_integer("base_steps", 240, "Steps of plain fine-tuning.", lower_bound=1)
_ROUND_STEPS = flags.DEFINE_integer(
    "round_steps", 240, "Steps in each of two rounds of consistency tuning.", lower_bound=1
)
_TIMED = flags.DEFINE_integer("timed", 24, "How many test prompts are timed.", lower_bound=0)

_HELD_OUT_EVERY, _BLOCK, _LONGEST_ANSWER, _RANK = 5, 6, 128, 16
_PROMPTS_PER_STEP = 3
_SETTINGS = training.Settings(
    rows=1, length=512, scored=256, optimizer="muon", learning_rate=3e-3, checkpoint_every=25
)


def split(path: str) -> tuple[list[training.Pair], list[training.Pair]]:
    """Every fifth database, in the order of their names, is held out."""
    pairs = training.read_pairs(
        path,
        prompt="Tables: {schema}\nWrite SQL for: {question}",
        answer="{query}",
        group="{db_id}",
    )
    pairs = [dataclasses.replace(pair, answer=" ".join(pair.answer.split())) for pair in pairs]
    held_out = sorted({pair.group for pair in pairs})[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
    if not held_out:
        raise specdec.SpecdecError(f"{path} needs at least {_HELD_OUT_EVERY} databases. Add some.")
    test = [pair for pair in pairs if pair.group in held_out]
    return [pair for pair in pairs if pair.group not in held_out], test


def run() -> None:
    pairs, test = split(_DATA.value)
    board = Scoreboard(Path(_OUT.value), test, _LONGEST_ANSWER, _TIMED.value)
    model = specdec.load(_MODEL.value, native=False, dtype="float32")
    examples = training.encode_pairs(model, pairs)
    settings = dataclasses.replace(_SETTINGS, steps=_BASE_STEPS.value, together=6)
    board.train("base", training.NextToken(model, lora=_RANK), examples, settings)
    board.write_test()

    random.Random(0).shuffle(examples)
    settings = dataclasses.replace(_SETTINGS, steps=_ROUND_STEPS.value, together=3)
    rounds = (("base", "first-round", "own"), ("first-round", "cllm", "reference"))
    for half, (before, after, labels) in enumerate(rounds):
        prompts = examples[half::2][: _PROMPTS_PER_STEP * settings.steps]
        found = board.collect(f"{after}-trajectories", before, prompts, block=_BLOCK, sliding=True)
        objective = training.Consistency(
            board.trainable(before), labels=labels, states=2, watch=4, lora=_RANK
        )
        board.train(after, objective, found, settings)

    jacobi = drafters.Jacobi(_BLOCK)
    entries = {"fine-tuned": Entry("base", jacobi), "CLLM": Entry("cllm", jacobi)}
    rows = board.show(f"Spider, {len(test)} questions on unseen databases", entries, "base")
    ratio = rows["CLLM"]["tokens_per_pass"] / rows["fine-tuned"]["tokens_per_pass"]
    print(f"The CLLM has {ratio:.2f} times the tokens a pass.")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    specdec.cache_compilations()
    try:
        run()
    except specdec.SpecdecError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    app.run(main)
