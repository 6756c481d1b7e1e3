"""Times rollouts against Tunix's own sampler, and trains with them under Tunix's GRPO.

    python experiments/rollouts.py
    python experiments/rollouts.py --parts=swap

The model is a Llama, in float32. The parts `speed` and `grpo` need the `tunix` extra.
"""

import dataclasses
import functools
import re
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
from absl import flags
from common.experiment import Experiment, load
from common.launcher import TINY_BYTES, define_parts, launch
from safetensors.flax import load_file

import specdec
from specdec import clock

TARGET = flags.DEFINE_string("target", "HuggingFaceTB/SmolLM2-135M-Instruct", "The policy.")
TOKENS = flags.DEFINE_integer("max_new_tokens", 128, "In the part `speed`.", lower_bound=4)
REPEATS = flags.DEFINE_integer("repeats", 3, "Each sampler's turns.", lower_bound=1)
SWAPS = flags.DEFINE_integer("swaps", 50, "In the part `swap`.", lower_bound=2)
STEPS = flags.DEFINE_integer("steps", 16, "Of GRPO.", lower_bound=2)
RATE = flags.DEFINE_float("learning_rate", 2e-5, "Of GRPO.")
_QUICK = {"target": TINY_BYTES, "max_new_tokens": 4, "repeats": 1, "swaps": 2, "steps": 2}
_SAMPLES = 4
_QUESTIONS = (
    "A train covers 180 km in 2 hours. How far does it go in 5 hours? Think step by step.",
    "Write a Python function that tells whether a number is prime.",
    "Explain why the sky is blue.",
    "Tom has 12 apples, gives 5 away and buys 8. How many has he now? Think step by step.",
)


def swap() -> None:
    target = load(TARGET.value, dtype="float32")
    arrays = load_file(f"{target.info.folder}/model.safetensors")
    arrays, seconds, memory = jax.tree.map(jnp.float32, arrays), [], []
    with specdec.Engine(target, batch_size=2) as engine:
        for _ in range(SWAPS.value + 1):
            arrays = jax.block_until_ready(jax.tree.map(lambda x: 0.9999 * x, arrays))
            watch = clock.Stopwatch()
            engine.update(target=jax.block_until_ready(engine.target.with_arrays(arrays)))
            seconds.append(watch.seconds)
            engine.submit(_QUESTIONS[2], max_new_tokens=2).result()
            memory.append(psutil.Process().memory_info().rss / 1e6)
    half = len(memory) // 2
    print(
        f"Swap       median {statistics.median(seconds[1:]):.3f} s, most {max(seconds[1:]):.3f} s"
    )
    print(f"Memory     at most {max(memory[1 : half + 1]):,.0f} MB in the first half of the swaps,")
    print(f"           and {max(memory[half + 1 :]):,.0f} MB in the second")


def speed() -> None:
    from flax import nnx
    from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig
    from tunix.rl.rollout.vanilla_rollout import VanillaRollout

    from specdec.integrations.tunix import Rollout

    actor, tokenizer = _actor()
    chats = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts, width = np.repeat(texts, _SAMPLES), 1 + max(len(tokenizer.encode(x)) for x in texts)
    config = RolloutConfig(TOKENS.value, max_prompt_length=width, seed=0)
    sizes = actor.config.num_layers, actor.config.num_kv_heads, actor.config.head_dim
    samplers = {
        "Tunix": VanillaRollout(actor, tokenizer, CacheConfig(width + TOKENS.value, *sizes)),
        "plain": Rollout(actor, tokenizer),
        "auto": Rollout(actor, tokenizer, drafter="auto"),
        "int16": Rollout(actor, tokenizer, quantize="int16"),
    }
    # The rows, the limit, and whether the weights are new.
    cases = {
        "Whole step": (prompts, TOKENS.value, True),
        "Start, 16 rows": (prompts, TOKENS.value // 4, False),
        "Tail, 2 rows": (prompts[:: 2 * _SAMPLES], TOKENS.value, False),
    }

    def trial(name: str, prompts: Any, limit: int, is_new: bool) -> float:
        if is_new:
            nnx.update(actor, jax.block_until_ready(jax.tree.map(jnp.copy, nnx.state(actor))))
        watch, own = clock.Stopwatch(), dataclasses.replace(config, max_tokens_to_generate=limit)
        output = samplers[name].generate(prompts.tolist(), own)
        return sum(map(len, output.tokens)) / watch.seconds

    for case, settings in cases.items():
        names = [name for name in samplers if settings[-1] or name != "Tunix"]
        trials = {name: functools.partial(trial, name, *settings) for name in names}
        rates = clock.medians(trials, REPEATS.value)
        for name, rate in rates.items():
            others = [f"{rate / rates[x]:.2f} x {x}" for x in names[: names.index(name)]]
            print(f"{case:<15} {name:<6} {', '.join([f'{rate:.1f} tokens/s', *others])}")


def grpo() -> None:
    import tunix

    from specdec.integrations.tunix import Rollout

    (actor, tokenizer), rng, rewards = _actor(), np.random.default_rng(0), []
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("fsdp", "tp"))

    def batch() -> dict[str, np.ndarray]:
        pairs = rng.integers(1, 10, (4, 2))
        return {
            "prompts": np.array([f"Q: What is {a}+{b}?\nA:" for a, b in pairs]),
            "sums": pairs.sum(1),
        }

    def is_right(prompts: Any, completions: list[str], sums: Any, **_: Any) -> list[float]:
        """Whether the answer's first number is the sum."""
        numbers = (re.findall(r"\d+", text, re.ASCII)[:1] for text in completions)
        rewards.append([float(x == [str(n)]) for x, n in zip(numbers, sums, strict=True)])
        return rewards[-1]

    width = 1 + len(tokenizer.encode(batch()["prompts"][0]))
    config = tunix.RolloutConfig(6, max_prompt_length=width, seed=0, return_logprobs=True)
    training = tunix.RLTrainingConfig(
        actor_optimizer=optax.adam(RATE.value), max_steps=STEPS.value, eval_every_n_steps=10**9
    )
    settings = tunix.ClusterConfig(
        role_to_mesh={tunix.Role.ACTOR: mesh, tunix.Role.ROLLOUT: mesh},
        rollout_engine=Rollout,
        rollout_config=config,
        training_config=training,
    )
    cluster = tunix.RLCluster(actor=actor, tokenizer=tokenizer, cluster_config=settings)
    del actor

    def difference() -> float:
        """Between our log-probabilities and the trainer's, at its largest."""
        output, pad = (
            cluster.generate([*np.repeat(batch()["prompts"], 8)]),
            cluster.rollout.pad_id(),
        )
        answers = np.stack([np.pad(x, (0, 6 - len(x)), constant_values=pad) for x in output.tokens])
        theirs = cluster.get_old_per_token_logps(output.left_padded_prompt_tokens, answers)
        return np.abs(np.concatenate(output.logprobs) - np.asarray(theirs)[answers != pad]).max()

    before = difference()
    learner = tunix.GRPOLearner(cluster, tunix.GRPOConfig(num_generations=8, beta=0.0), is_right)
    learner.train([batch() for _ in range(STEPS.value)])
    print("Reward     " + " ".join(f"{mean:.2f}" for mean in np.mean(rewards, 1)))
    print(f"Logprobs   differ by at most {before:.1e} before, and {difference():.1e} after")


def _actor() -> tuple[Any, Any]:
    """The checkpoint as Tunix's own loader reads it, and transformers' tokenizer."""
    from transformers import AutoTokenizer
    from tunix.models.llama3 import model, params

    target = load(TARGET.value, dtype="float32")
    own, folder = target.config, target.info.folder
    sizes = own.layers, own.vocab_size, own.width, own.mlp_width, own.heads, own.head_dim
    rest = own.kv_heads, own.rope.theta, own.norm_eps
    config = model.ModelConfig(*sizes, *rest, weight_tying=own.tied_head)
    # Tunix's Llama ignores its config's.
    model.apply_rope = functools.partial(model.apply_rope, rope_theta=own.rope.theta)
    actor = params.create_model_from_safe_tensors(folder, config, dtype=jnp.float32)
    return actor, AutoTokenizer.from_pretrained(folder)


_PARTS = {"swap": swap, "speed": speed, "grpo": grpo}
PARTS = define_parts(_PARTS)


def main(_: Experiment) -> None:
    for part in PARTS.value:
        _PARTS[part]()


if __name__ == "__main__":
    launch(main, quick=_QUICK)
