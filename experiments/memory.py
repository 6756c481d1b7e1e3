"""What does drafting from memory gain, cold and warm? It also fits the drafter's estimates.

    python experiments/memory.py --spec_bench=half.jsonl --gsm8k_train=train.jsonl \\
        --gsm8k_test=test.jsonl --spider=spider_dev.jsonl
    python experiments/memory.py --parts=fit --recorded=chat.jsonl,sql.jsonl,gsm8k.jsonl

`fit` reads what `specdec generate --json --top_logprobs=8` has printed for other prompts, and
writes the contents of specdec/drafters/memory/fitted.py.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

from absl import app, flags
from common import memory_fit
from common.experiment import Experiment
from common.launcher import QUICK_PROMPTS, define_parts, launch

import specdec
from specdec import analysis, drafters
from specdec.io.prompts import read_prompts

SPEC_BENCH = flags.DEFINE_string("spec_bench", None, "Spec-Bench's questions.")
TRAIN = flags.DEFINE_string("gsm8k_train", None, "GSM8K's training questions.")
TEST = flags.DEFINE_string("gsm8k_test", None, "Its test questions.")
SPIDER = flags.DEFINE_string("spider", None, "Records with a schema and a question.")
RECORDED = flags.DEFINE_list("recorded", [], "For fit: a file of answers for each kind of text.")
PARTS = define_parts(["spec_bench", "gsm8k", "spider", "repeat", "fit"])
flags.FLAGS.set_default("parts", "spec_bench,gsm8k,spider,repeat")


def _path(flag: flags.FlagHolder) -> Path:
    if not flag.value:
        raise app.UsageError(f"Pass --{flag.name}, or choose other --parts.")
    return Path(flag.value)


def _questions(flag: flags.FlagHolder, count: int) -> list[Any]:
    return [record.first_prompt() for record in read_prompts(_path(flag))][:count]


def _memory(experiment: Experiment, name: str, prompts: list[Any]) -> drafters.Memory:
    """What the target's answers leave behind. A batch writes them far faster."""
    config, path = experiment.config, experiment.out / f"{name}-{len(prompts)}.memory"
    target, shared = experiment.model("target"), specdec.SharedState()
    if not path.exists():
        options = {"max_new_tokens": config.warming_tokens, "batch_size": config.warming_batch}
        drafter = drafters.Memory(nodes=1)
        specdec.generate(target, prompts, drafter=drafter, shared=shared, **options)
        path.parent.mkdir(parents=True, exist_ok=True)
        drafters.Memory.of(shared).save(path)
    return drafters.Memory.load(path, target)


def _case(experiment: Experiment, part: str) -> tuple[Any, drafters.Memory | None]:
    """The prompts to time, and the memory to start from."""
    config = experiment.config
    if part == "gsm8k":
        earlier = _questions(TRAIN, config.gsm8k_earlier)
        return _questions(TEST, config.gsm8k_timed), _memory(experiment, part, earlier)
    if part == "spider":
        records = map(json.loads, _path(SPIDER).read_text("utf-8").splitlines())
        prompts = [config.spider_prompt.format(**record) for record in records]
        earlier, timed = prompts[: config.spider_earlier], prompts[config.spider_earlier :]
        return timed[: config.spider_timed], _memory(experiment, part, earlier) if earlier else None
    sample = analysis.Workload(_path(SPEC_BENCH), per_category=config.per_category, turns=1)
    if part == "spec_bench":
        return sample, None
    prompts = [question.prompt for question in sample][: config.repeated]
    return prompts, _memory(experiment, part, prompts)


def _time(experiment: Experiment, part: str) -> None:
    target, (prompts, memory) = experiment.model("target"), _case(experiment, part)
    auto: Any = drafters.auto(target, memory=memory)
    methods = {"auto": auto}
    if isinstance(auto, drafters.Merge):
        members = drafters.Lookup(min(auto.slots, 15), 2), drafters.Recycling(auto.slots)
        methods["lookup with recycling"] = dataclasses.replace(auto, drafters=members)
    options = {"max_new_tokens": experiment.config.max_new_tokens, "cold": part == "spec_bench"}
    report = analysis.benchmark(target, methods, prompts, out=experiment.out / part, **options)
    print(f"\n# {part}\n{report}", flush=True)


def _fit(experiment: Experiment) -> None:
    texts = [[*map(json.loads, Path(x).read_text("utf-8").splitlines())] for x in RECORDED.value]
    if experiment.quick:
        asked = _questions(SPEC_BENCH, 2)
        answers = experiment.answers(asked, specdec.Sampling(), top_logprobs=8)
        texts = [[answer.to_dict() for answer in answers]]
    if not texts:
        raise app.UsageError("Pass --recorded.")
    weights, losses = memory_fit.fit(memory_fit.replay(texts), experiment.config.fit_steps)
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
    experiment.out.mkdir(parents=True, exist_ok=True)
    experiment.write_text("fitted.py", memory_fit.source(weights))


def main(experiment: Experiment) -> None:
    for part in PARTS.value:
        _fit(experiment) if part == "fit" else _time(experiment, part)


if __name__ == "__main__":
    quick = dict.fromkeys(("spec_bench", "gsm8k_train", "gsm8k_test", "spider"), QUICK_PROMPTS)
    launch(main, config="memory.py", out="memory", quick=quick)
