"""Counts how often speculation on XLA, in 16 bits, gives exactly the text of plain decoding.

    python experiments/same_text.py --prompts=FILE

Each answer is greedy, and goes on past its end to the limit. A tree comes from lookup and
recycling, so that accepted tokens lie in other slots than plain decoding gives them.
"""

import numpy as np
from absl import flags
from common.experiment import Experiment, sample
from common.launcher import QUICK_PROMPTS, TINY, launch

import specdec
from specdec import drafters

_QUICK = {"target": TINY, "prompts": QUICK_PROMPTS, "count": 2, "max_new_tokens": 8}

TARGET = flags.DEFINE_string("target", "HuggingFaceTB/SmolLM2-360M-Instruct", "The model.")
DTYPE = flags.DEFINE_enum("dtype", "bfloat16", ["bfloat16", "float16"], "Its precision.")
PROMPTS = flags.DEFINE_string("prompts", None, "A prompt file. First turns are used.")
COUNT = flags.DEFINE_integer("count", 30, "Sample this many prompts.", lower_bound=1)
LONGEST = flags.DEFINE_integer("longest", 160, "A prompt's most characters.", lower_bound=1)
TOKENS = flags.DEFINE_integer("max_new_tokens", 128, "For each answer.", lower_bound=1)
NODES = flags.DEFINE_integer("nodes", 3, "The size of the tree.", lower_bound=1)
ROWS = flags.DEFINE_integer("batch_size", 30, "The rows that run together.", lower_bound=1)


def main(_: Experiment) -> None:
    prompts = [question.prompt for question in sample(PROMPTS.value, COUNT.value, LONGEST.value)]
    target = specdec.load(TARGET.value, dtype=DTYPE.value, native=False)
    tree = drafters.Merge([drafters.Lookup(), drafters.Recycling(nodes=NODES.value)], NODES.value)
    options = {"max_new_tokens": TOKENS.value, "eos_ids": (), "batch_size": ROWS.value}
    plain, drafted = (specdec.generate(target, prompts, drafter=x, **options) for x in (None, tree))
    pairs = list(zip(plain, drafted, strict=True))
    texts = sum(a.tokens == b.tokens for a, b in pairs)
    bits = sum(np.array_equal(a.logprobs, b.logprobs) for a, b in pairs)
    print(f"{texts} of {len(pairs)} answers have the tokens of plain decoding.")
    print(f"{bits} of {len(pairs)} have its log-probabilities, bit for bit.")
    print(f"{sum(result.stats.accepted for result in drafted)} draft tokens were accepted.")


if __name__ == "__main__":
    launch(main, quick=_QUICK, required=["prompts"])
