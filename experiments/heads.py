"""Checks a published head: its acceptance length against the published one, and what it costs.

    python experiments/heads.py --parts=acceptance --prompts=prompts.jsonl --head=NAME
    python experiments/heads.py --parts=cost

`acceptance` downloads the head and its target, and decodes with the fixed chain that papers use.
`cost` downloads nothing: it times random weights in the shapes of MiniCPM5-2B and its DSpark head.
"""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app, flags
from common.experiment import Experiment
from common.launcher import QUICK_PROMPTS, TINY, define_parts, launch

import specdec
from specdec import drafters
from specdec.analysis.bench import tables, timing
from specdec.checkpoints.drafts import head_placement, with_quantized_output
from specdec.checkpoints.heads import read_head
from specdec.drafters.adaptive.head_times import drafting_costs
from specdec.io.prompts import read_prompts
from specdec.models import Rope, Transformer, TransformerConfig, random_transformer
from specdec.prompting import inputs


class Published(NamedTuple):
    """Acceptance lengths, which count the bonus token, and the conditions that they were for."""

    target: str
    lengths: dict[str, float]
    source: str
    draft_length: int = 7
    temperature: float = 0.0
    thinking: bool | None = None


def _deepspec(kind: str, *lengths: float) -> tuple[str, Published]:
    by_set = dict(zip(("GSM8K", "HumanEval", "MT-Bench"), lengths, strict=True))
    return f"deepseek-ai/{kind}", Published(
        "Qwen/Qwen3-4B", by_set, "the DSpark paper", 7, 1.0, False
    )


MINICPM = "openbmb/MiniCPM5-2B-DSpark"
PUBLISHED = dict(
    [
        (MINICPM, Published("openbmb/MiniCPM5-2B", {"three prompts": 4.87}, "ARahim3/mlx-dspark")),
        _deepspec("dspark_qwen3_4b_block7", 6.11, 5.38, 3.64),
        _deepspec("dflash_qwen3_4b_block7", 5.40, 4.74, 3.07),
        _deepspec("eagle3_qwen3_4b_ttt7", 5.14, 4.16, 2.39),
    ]
)
MUCH_LOWER = 0.75
"""The share of the lowest published figure below which a head is suspect."""

SHAPES = TransformerConfig(130_560, 2048, 42, 16, 2, 128, 6144, rope=Rope(5e6))
QUICK_SHAPES = TransformerConfig(128, 64, 2, 2, 1, 32, 128)

PARTS = define_parts(["acceptance", "cost"])
HEAD = flags.DEFINE_string("head", MINICPM, f"Any head. Figures are known for {[*PUBLISHED]}.")
TARGET = flags.DEFINE_string("target", None, "By default, that of the published figure.")
FIGURE = flags.DEFINE_float("published", None, "The acceptance length to compare with.", 1)
LENGTH = flags.DEFINE_integer("length", None, "Draft tokens a round. Default: as published.", 1)
TEMPERATURE = flags.DEFINE_float("temperature", None, "By default, as published.", 0)
THINKING = flags.DEFINE_bool(
    "thinking", None, "The template's enable_thinking. Default: as published."
)
PROMPTS = flags.DEFINE_string("prompts", None, "A file of prompts.")
COUNT = flags.DEFINE_integer("count", 20, "How many of them to use.", 1)
TOKENS = flags.DEFINE_integer("max_new_tokens", 256, "For each prompt.", 2)


def compare_acceptance(quick: bool) -> None:
    known = PUBLISHED.get(HEAD.value, Published("", {}, ""))
    if FIGURE.value:
        known = known._replace(lengths={"its own prompts": FIGURE.value}, source="--published")
    if not (PROMPTS.value and (TARGET.value or known.target)):
        raise app.UsageError("Pass --prompts, and --target for a head that is not listed.")
    records = itertools.islice(read_prompts(PROMPTS.value), COUNT.value)
    temperature = known.temperature if TEMPERATURE.value is None else TEMPERATURE.value
    thinking = known.thinking if THINKING.value is None else THINKING.value
    target = specdec.load(TARGET.value or known.target)
    template = None if thinking is None else {"enable_thinking": thinking}
    prompts = [
        inputs.encode(target, r.first_prompt(), True, chat_options=template) for r in records
    ]
    options: Any = {"length": LENGTH.value or known.draft_length, "branching": 1}
    if quick and not HEAD.present:
        drafter: Any = drafters.DraftBlock(random_head(target, None), **options)
    else:
        drafter = drafters.load(HEAD.value, target, quantize=None, **options)
    results = specdec.generate(
        target,
        prompts,
        drafter=drafter,
        verifier=specdec.verifiers.Rejection() if temperature else None,
        sampling=specdec.Sampling(temperature),
        max_new_tokens=TOKENS.value,
        batch_size=1,
        seed=0,
    )
    stats = specdec.Stats.pooled([result.stats for result in results])
    measured = stats.tokens_per_round or 0.0
    print(
        f"Acceptance length: {measured:.2f} over {stats.rounds} rounds, with chains of "
        f"{drafter.depth} at temperature {temperature}."
    )
    for prompt_set, length in known.lengths.items():
        print(f"Published: {length:.2f} on {prompt_set}, from {known.source}.")
    if not known.lengths:
        print("No figure is known for this head. Give one with --published.")
    elif measured < MUCH_LOWER * min(known.lengths.values()):
        print("That is MUCH LOWER. Check the target, the prompts, --thinking and the head's taps.")
    else:
        print(f"That is at least {MUCH_LOWER:.0%} of the lowest published figure.")


def random_head(target: Transformer, quantize: str | None) -> Any:
    """A DSpark head like MiniCPM5-2B's, stored as `drafters.load` would store it."""
    config = target.config
    entries = {
        "architectures": ["Qwen3DSparkModel"],
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "num_hidden_layers": min(5, config.layers),
        "target_layer_ids": np.linspace(0, config.layers - 2, 5, dtype=int).tolist(),
        "block_size": 7,
        "mask_token_id": 0,
    }
    blueprint, precision = (
        read_head(entries, config.layers),
        head_placement(target, quantize).precision,
    )
    rng = np.random.default_rng(0)

    def draw(parameter: Any) -> Any:
        values = (rng.random(parameter.shape, np.float32) - 0.5) * parameter.shape[-1] ** -0.5
        return precision.store(parameter, (values + (values.ndim == 1)).astype("bfloat16"))

    head = blueprint.build(jax.tree.map(draw, blueprint.head.declare()), precision, target.info)
    return with_quantized_output(head, target, quantize)


def measure_cost(quick: bool) -> None:
    target = random_transformer(QUICK_SHAPES if quick else SHAPES, dtype="bfloat16")
    forms = ["int8", "int4"] if target.native else [None]
    chains = [drafters.DraftBlock(random_head(target, form), branching=1) for form in forms]
    sampling = specdec.Sampling(TEMPERATURE.value or 0)
    step, costs = drafting_costs(target, chains, 1, 1 if quick else 9, sampling)
    seconds = timing.pass_seconds([(target, 8)], 1, 1 if quick else 3)[0]
    verifying, (length,) = seconds[-1] / seconds[0], PUBLISHED[MINICPM].lengths.values()
    print(
        f"A plain step takes {step * 1e3:.1f} ms. Verifying 7 tokens takes {verifying:.2f} steps."
    )
    rows = [
        [str(form), f"{cost:.3f}", f"{length / (cost + verifying):.2f}"]
        for form, cost in zip(forms, costs, strict=True)
    ]
    header = ["head", "drafting 7, in steps", f"ESTIMATED speed-up at acceptance length {length}"]
    print(tables.render(tables.table(header, rows)))


def main(experiment: Experiment) -> None:
    for part in PARTS.value:
        {"acceptance": compare_acceptance, "cost": measure_cost}[part](experiment.quick)


if __name__ == "__main__":
    launch(main, quick={"target": TINY, "prompts": QUICK_PROMPTS, "count": 2, "max_new_tokens": 16})
