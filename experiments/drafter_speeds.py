"""How fast are the drafters that need no training, and does `auto` ever lose?

python experiments/drafter_speeds.py --config=configs/drafter_speeds.py --prompts=question.jsonl
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import app, flags
from ml_collections import config_flags

import specdec
from specdec import analysis, drafters
from specdec.analysis.bench.workload import Workload
from specdec.drafters import lengths
from specdec.models import random_transformer

CONFIG = config_flags.DEFINE_config_file("config")
PROMPTS = flags.DEFINE_string("prompts", None, "A prompt file.", required=True)
CORPUS = flags.DEFINE_string("corpus", None, "Text or records to index, for the tour.")
FIELD = flags.DEFINE_string("corpus_field", None, "The key that holds the corpus's text.")
PARTS = flags.DEFINE_list("parts", "groups,edit,useless,batch,tour", "What to measure.")
OUT = flags.DEFINE_string("out", "results/drafter_speeds", "Gets a folder for each part.")

# The methods, the prompts, and the options of `analysis.benchmark`.
Race = tuple[dict[str, specdec.Drafter], Any, dict[str, Any]]


def groups(target: Any, draft: Any, config: Any) -> Race:
    """`auto` with and without the draft, against fixed lengths, on a sample of each category."""
    costs = drafters.Costs.measure(target, draft)
    methods = {
        "auto": drafters.auto(target, draft, costs=costs),
        "auto without a draft": drafters.auto(target, costs=costs),
        **{f"draft of {n}": drafters.DraftModel(draft, n) for n in config.fixed_lengths},
    }
    return methods, Workload(Path(PROMPTS.value), per_category=config.per_category, turns=1), {}


def edit(target: Any, draft: Any, config: Any) -> Race:
    """A small change to 40 lines of code, where the answer mostly copies the prompt."""
    return {"auto without a draft": drafters.auto(target)}, [config.edit], {"max_new_tokens": 512}


def useless(target: Any, draft: Any, config: Any) -> Race:
    """A draft that costs as much as the real one, and has random weights."""
    noise = random_transformer(draft.config, quantize="int8")
    return {"auto": drafters.auto(target, noise)}, _sample(config.useless_prompts), {}


def batch(target: Any, draft: Any, config: Any) -> Race:
    """So many rows that a pass has no arithmetic to spare."""
    size = config.batch_size
    methods = {"auto": drafters.auto(target, draft, batch_size=size)}
    # The shorter prompts, since both methods' caches must fit in memory at once.
    prompts = sorted((question.prompt for question in _sample(2 * size)), key=len)[:size]
    return methods, prompts, {"batch_size": size, "max_new_tokens": config.short_tokens}


def tour(target: Any, draft: Any, config: Any) -> Race:
    """Every other drafter, with its defaults."""
    middle = specdec.load(config.middle, quantize="int8")
    methods: dict[str, specdec.Drafter] = {
        "jacobi": drafters.Jacobi(),
        "lookahead": drafters.Lookahead(),
        "lookup": drafters.Lookup(),
        "recycling": drafters.Recycling(),
        "tree": drafters.DraftTree(draft),
        "chain": drafters.DraftModel(middle, drafter=drafters.DraftModel(draft, 2)),
        "lookup under a draft": drafters.DraftModel(draft, drafter=drafters.Lookup()),
        "confidence": drafters.DraftModel(draft, 12, rule=lengths.Confidence()),
    }
    if CORPUS.value:
        index = drafters.CorpusIndex.from_files([CORPUS.value], target, field=FIELD.value)
        methods["corpus"] = drafters.Corpus(index)
    return methods, _sample(config.tour_prompts), {"max_new_tokens": config.short_tokens}


def _sample(size: int) -> Workload:
    return Workload(Path(PROMPTS.value), limit=size, turns=1)


RACES: dict[str, Callable[[Any, Any, Any], Race]] = {
    race.__name__: race for race in (groups, edit, useless, batch, tour)
}
flags.register_validator("parts", lambda parts: set(parts) <= set(RACES), f"from {list(RACES)}")


def main(_: list[str]) -> None:
    config = CONFIG.value
    specdec.cache_compilations()
    target, draft = specdec.load(config.target), specdec.load(config.draft, quantize="int8")
    for part in PARTS.value:
        methods, prompts, options = RACES[part](target, draft, config)
        options = {"max_new_tokens": config.max_new_tokens, "out": Path(OUT.value, part)} | options
        print(f"\n# {part}\n{analysis.benchmark(target, methods, prompts, **options)}", flush=True)


if __name__ == "__main__":
    app.run(main)
