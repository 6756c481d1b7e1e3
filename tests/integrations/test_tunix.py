"""Tiny models under Tunix's own cluster, forward pass and GRPO trainer. It needs two devices."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
import tunix
from flax import nnx
from jax.sharding import Mesh
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from specdec import SpecdecError, drafters
from specdec.checkpoints import arrays
from specdec.integrations import tunix_models
from specdec.integrations.tunix import Rollout

pytestmark = pytest.mark.filterwarnings("ignore:Tunix trains this", "ignore::DeprecationWarning")

SIZES = dict(num_layers=1, vocab_size=16, embed_dim=32, hidden_dim=64, num_heads=4, head_dim=16)
SIZES |= dict(num_kv_heads=2, rope_theta=100, norm_eps=1e-5)
MODELS = {
    "llama": (llama3.Llama3, llama3.ModelConfig(**SIZES, weight_tying=True)),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig(**SIZES)),
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig(**SIZES, use_tied_embedding=True)),
    "experts": (qwen3.Qwen3, qwen3.ModelConfig(**SIZES, num_experts=3, num_experts_per_tok=2)),
}
CONFIG = RolloutConfig(8, temperature=0.7, max_prompt_length=12, seed=0, return_logprobs=True)
PROMPTS = ["3456789ab2c"] * 3 + ["d2e"]
Auto = functools.partial(Rollout, drafter="auto")


class Hex:
    """A token for each digit. As in SmolLM2-Instruct, it pads with the EOS, which prompts hold."""

    def encode(self, text):
        return [int(digit, 16) for digit in text]

    def decode(self, ids):
        return "".join(f"{token:x}" for token in ids)

    def bos_id(self):
        return 1

    def eos_id(self):
        return 2

    pad_id = eos_id


def shaken(state, seed, scale=0.15):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + np.float32(rng.normal(0, scale, x.shape)), state)


def actor(name="llama", lora=None):
    kind, config = MODELS[name]
    graph, state = nnx.split(nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0))))
    state = jax.tree.map(lambda x: np.full(x.shape, x.ndim == 1, np.float32), state)
    model = nnx.merge(graph, jax.device_put(shaken(state, 0)))
    if lora is None:
        return model
    rules = [
        qwix.LoraRule(module_path=".*(q_proj|down_proj|router)", rank=2, alpha=6.0, **lora),
        qwix.LoraRule(module_path=".*(o_proj|up_proj|lm_head)", rank=4, alpha=2.0),
    ]
    ids = jnp.zeros((1, 2), jnp.int32)
    inputs = ids, ids, None, jnp.ones((1, 2, 2), bool)
    apply = functools.partial(qwix.apply_lora_to_model, provider=qwix.LoraProvider(rules))
    return nnx.jit(lambda m, rngs: apply(m, **dict(zip(NAMES, inputs, strict=True)), rngs=rngs))(
        model, nnx.Rngs(0)
    )


NAMES = "input_tokens", "positions", "cache", "attention_mask"


def assert_agrees_with_the_trainer(rollout, output):
    padded = [np.pad(x, (0, 8 - len(x)), constant_values=rollout.pad_id()) for x in output.tokens]
    theirs = rollout.get_per_token_logps(output.left_padded_prompt_tokens, np.stack(padded))
    assert sum(map(len, output.logprobs)) > 8
    for ours, row in zip(output.logprobs, np.asarray(theirs), strict=True):
        np.testing.assert_allclose(ours, row[: len(ours)], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "lora"),
    [(name, {}) for name in MODELS] + [("llama", None), ("llama", {"weight_qtype": "nf4"})],
    ids=str,
)
def test_logprobs_are_the_trainers_before_and_after_it_changes_the_actor(name, lora):
    model = actor(name, lora)
    rollout, trained = (
        Rollout(model, Hex(), None, CONFIG),
        nnx.Param if lora is None else nnx.LoRAParam,
    )
    for seed in (1, 2):
        assert_agrees_with_the_trainer(rollout, rollout.generate(PROMPTS, CONFIG))
        nnx.update(model, shaken(nnx.state(model, trained), seed))
    assert rollout.model() is model


def test_filters_leave_the_logprobs_as_the_trainer_computes_them():
    rollout = Rollout(actor(), Hex(), None, CONFIG)
    output = rollout.generate(PROMPTS, dataclasses.replace(CONFIG, top_k=3, top_p=0.9))
    assert_agrees_with_the_trainer(rollout, output)


def test_greedy_answers_are_those_of_tunix_s_sampler():
    class OtherPad(Hex):
        def pad_id(self):
            return 0

    model, config = actor(), dataclasses.replace(CONFIG, top_p=None)
    prompts = ["13456789ab2c", "d2e", "f", "777"]
    theirs = VanillaRollout(model, OtherPad(), CacheConfig(32, 1, 2, 16))
    stop = int(theirs.generate(prompts, config).tokens[0][-1])
    config = dataclasses.replace(config, eos_tokens=[stop])
    expected, ours = (x.generate(prompts, config) for x in (theirs, Rollout(model, Hex())))
    assert ours.text == expected.text and len(ours.tokens[0]) < 8
    np.testing.assert_array_equal(
        ours.left_padded_prompt_tokens.clip(0), expected.left_padded_prompt_tokens
    )
    np.testing.assert_allclose(np.hstack(ours.logprobs), np.hstack(expected.logprobs), atol=1e-4)


@pytest.mark.parametrize("seed", [lambda: 5, lambda: jax.random.key(5)])
def test_every_row_and_call_has_its_own_seed_and_a_run_repeats(seed):
    config = dataclasses.replace(CONFIG, temperature=3.0, seed=seed(), eos_tokens=[0])

    def run():
        rollout = Rollout(actor(), Hex())
        texts = [rollout.generate(PROMPTS[:3], config).text]
        target = rollout.engine.target
        texts += [rollout.generate(PROMPTS[:3], config).text]
        assert rollout.engine.target is target  # Unchanged weights are not converted again.
        return [*texts[0], *texts[1]]

    assert run() == run() and len(set(run())) == 6


def test_a_mesh_splits_the_layers_by_the_path_of_an_accelerator(monkeypatch):
    mesh = Mesh(np.reshape(jax.devices()[:2], (1, 2)), ("fsdp", "tp"))
    model = tunix.rl.reshard.reshard_model_to_mesh(actor("experts"), mesh)
    monkeypatch.setattr(arrays, "_has_accelerator", lambda: True)
    monkeypatch.setattr(tunix_models, "to_host", lambda same: same)
    rollout = Rollout(model, Hex(), mesh, CONFIG)
    assert_agrees_with_the_trainer(rollout, rollout.generate(PROMPTS, CONFIG))
    assert rollout.engine.target.is_split


def test_the_rope_of_the_trainer_is_followed_and_its_remedy_too(monkeypatch):
    with pytest.warns(UserWarning, match="1,000,000, not its config's 100"):
        assert tunix_models.config_of(actor())["rope_theta"] == 10**6
    monkeypatch.setattr(llama3, "apply_rope", functools.partial(llama3.apply_rope, rope_theta=100))
    assert tunix_models.config_of(actor())["rope_theta"] == 100
    with pytest.raises(SpecdecError, match="not Linear"):
        Rollout(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), Hex())


@pytest.mark.parametrize(
    ("device", "lora", "engine"),
    [(0, None, Auto), (1, {}, functools.partial(Rollout, drafter=drafters.Lookup()))],
    ids=["shared weights", "a mesh of its own, with LoRA"],
)
def test_grpo_raises_the_reward(device, lora, engine):
    own, other = (Mesh(np.array([[jax.devices()[i]]]), ("fsdp", "tp")) for i in (0, device))
    rewards = []

    def sevens(prompts, completions, **_):
        rewards.append([text.count("7") / 8 for text in completions])
        return rewards[-1]

    cluster = tunix.RLCluster(
        actor=actor(lora=lora),
        tokenizer=Hex(),
        cluster_config=tunix.ClusterConfig(
            role_to_mesh={tunix.Role.ACTOR: own, tunix.Role.ROLLOUT: other},
            rollout_engine=engine,
            rollout_config=CONFIG,
            training_config=tunix.RLTrainingConfig(
                actor_optimizer=optax.adam(0.02), max_steps=12, eval_every_n_steps=100
            ),
        ),
    )
    learner = tunix.GRPOLearner(cluster, tunix.GRPOConfig(num_generations=8, beta=0.0), sevens)
    assert learner.should_sync_weights == bool(device)
    learner.train([{"prompts": np.array(PROMPTS[2:])}] * 12)
    assert np.mean(rewards[:2]) < 0.2 and np.mean(rewards[-2:]) > 0.6, np.mean(rewards, 1)
    pairs = (
        jax.tree.leaves(nnx.state(x))
        for x in (cluster.rollout.model(), cluster.actor_trainer.model)
    )
    jax.tree.map(np.testing.assert_array_equal, *pairs)
    assert_agrees_with_the_trainer(cluster.rollout, cluster.generate(PROMPTS))
