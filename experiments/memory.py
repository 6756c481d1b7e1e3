"""What does drafting from memory gain, cold and warm? It also fits the drafter's estimates.

    python experiments/memory.py --spec_bench=half.jsonl --gsm8k_train=train.jsonl \\
        --gsm8k_test=test.jsonl --spider=spider_dev.jsonl
    python experiments/memory.py --parts=fit --recorded=chat.jsonl,sql.jsonl,gsm8k.jsonl

`fit` reads what `specdec generate --json --top_logprobs=8` has printed for other prompts, and
writes the contents of specdec/drafters/memory/fitted.py.
"""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from absl import app, flags
from common import memory_fit, tables
from common.experiment import Experiment
from common.launcher import QUICK_PROMPTS, define_parts, launch
from common.stored_results import rows_of

import specdec
from specdec import analysis, drafters
from specdec.analysis.bench import timing
from specdec.analysis.bench.figures import PLAIN
from specdec.io.prompts import read_prompts
from specdec.runtime import jobs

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


def _digest(prompts: list[Any]) -> str:
    return hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:12]


def _memory(experiment: Experiment, name: str, prompts: list[Any]) -> drafters.Memory:
    """What the target's answers leave behind. A batch writes them far faster."""
    config, path = experiment.config, experiment.out / f"{name}-{_digest(prompts)}.memory"
    target, shared = experiment.model("target"), specdec.SharedState()
    if not path.exists():
        options = {"max_new_tokens": config.warming_tokens, "batch_size": config.warming_batch}
        drafter = drafters.Memory(nodes=1)
        specdec.generate(target, prompts, drafter=drafter, shared=shared, **options)
        drafters.Memory.of(shared).save(path)
    return drafters.Memory.load(path, target)


def _case(experiment: Experiment, part: str) -> tuple[list[Any], drafters.Memory | None]:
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
    prompts = [question.prompt for question in sample]
    if part == "spec_bench":
        return prompts, None
    return prompts[: config.repeated], _memory(experiment, part, prompts[: config.repeated])


def _time(
    experiment: Experiment,
    part: str,
    prompts: list[Any],
    memory: drafters.Memory | None,
    costs: drafters.Costs,
) -> list[tables.Row]:
    """The methods take turns on each prompt. Plain decoding writes only an answer's start."""
    config, target = experiment.config, experiment.model("target")
    auto: Any = drafters.auto(target, costs=costs, memory=memory)
    methods = {PLAIN: None, "auto": auto}
    if part in config.compared and isinstance(auto, drafters.Merge):
        members = drafters.Lookup(min(auto.slots, 15), 2), drafters.Recycling(auto.slots)
        methods["lookup with recycling"] = dataclasses.replace(auto, drafters=members)
    plans = [
        jobs.plan(
            target,
            prompts,
            drafter=drafter,
            batch_size=1,
            max_new_tokens=config.max_new_tokens if drafter else config.plain_tokens,
            shared=None if part == "spec_bench" else specdec.SharedState(),
        )
        for drafter in methods.values()
    ]
    races: list[dict[str, timing.Lap]] = []
    for rivals in zip(*plans, strict=True):
        for job in () if races else rivals:
            job.warm_up()
        races.append(timing.race(dict(zip(methods, rivals, strict=True))))

    def row(name: str) -> tables.Row:
        own, plain = ([race[key] for race in races] for key in (name, PLAIN))
        pairs = [(a.results[0], b.results[0]) for a, b in zip(own, plain, strict=True)]
        timings = ([(lap.tokens, lap.decode_seconds) for lap in laps] for laps in (own, plain))
        stats = specdec.Stats.pooled([result.stats for result, _ in pairs])
        return {
            "case": part,
            "method": name,
            "prompts": len(races),
            "acceptance length": stats.acceptance_length,
            **tables.speedup_columns(*timings),
            "matched": sum(a.tokens[: len(b.tokens)] == b.tokens for a, b in pairs),
        }

    return [row(name) for name in methods if name != PLAIN]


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
    experiment.write_text("fitted.py", memory_fit.source(weights))


def main(experiment: Experiment) -> None:
    experiment.out.mkdir(parents=True, exist_ok=True)
    if "fit" in PARTS.value:
        _fit(experiment)
    if parts := [part for part in PARTS.value if part != "fit"]:
        costs = drafters.Costs.measure(experiment.model("target"))
        for part in parts:
            prompts, memory = _case(experiment, part)
            work = functools.partial(_time, experiment, part, prompts, memory, costs)
            settings = experiment.settings | {"prompts": _digest(prompts)}
            rows = rows_of(experiment.out / f"{part}.jsonl", settings, work)
            print(tables.markdown(rows), flush=True)


if __name__ == "__main__":
    quick = dict.fromkeys(("spec_bench", "gsm8k_train", "gsm8k_test", "spider"), QUICK_PROMPTS)
    launch(main, config="memory.py", out="memory", quick=quick)
