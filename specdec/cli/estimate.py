"""specdec estimate --target=NAME --draft=NAME --prompts=FILE

Predicts what --method=draft will gain at each length, from a short run on a few prompts. The draft
may be a model or a head.
"""

from absl import flags

from specdec.analysis.tuner import estimation
from specdec.analysis.tuner.tuning import conditions
from specdec.cli import measuring, options
from specdec.methods.setups import Setup


def define(values: flags.FlagValues) -> None:
    measuring.define(values, max_new_tokens=64, limit=estimation.PROMPTS)


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    setup = Setup(**measuring.without_method(options.setup_fields(values)), method="draft")
    workload = measuring.workload(values)
    target = setup.load_target()
    (draft,) = setup.load_drafts(target=target)
    with measuring.progress() as progress:
        found = estimation.estimate(
            target, draft, workload, progress=progress, **conditions(setup, target)
        )
    print(found)
