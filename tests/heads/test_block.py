"""DFlash and DSpark heads, against checkpoints and outputs that the reference packages wrote."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import SpecdecError, drafters, verifiers
from specdec.checkpoints.heads import read_head
from specdec.contracts import Nodes
from specdec.contracts.noise import gumbel_at
from specdec.decoding.statistics import Stats
from tests.checkpoints import edit_json, edit_tensors
from tests.heads.blocks.texts import ANCHOR, NEW_TOKENS, PROMPTS, TEXT, VOCAB

FIXTURES = Path(__file__).parent / "blocks"
HEADS = sorted(path.parent.name for path in FIXTURES.glob("*/expected.npz"))
slow = pytest.mark.slow


@functools.cache
def target_on(native=None):
    return specdec.load(FIXTURES / "target", native=native)


def load(name, native=None, **options):
    return drafters.load(FIXTURES / name, target_on(native), **{"quantize": None} | options)


def expected(name):
    return np.load(FIXTURES / name / "expected.npz")


@jax.jit
def one_block(target, head, previous):
    """The logits and the confidence after `TEXT[ANCHOR]`, with the context read in two parts."""
    zero = jnp.zeros(1, jnp.int32)
    nodes = Nodes.chain(jnp.array([TEXT[:ANCHOR]]), zero, zero + ANCHOR)
    taps = target.extend(target.init_cache(1, 32, ANCHOR), nodes, head.taps)[0].taps
    cache = head.stack.init_cache(1, 32, 6)
    for first, count in ((0, 6), (6, ANCHOR - 6)):
        cache = head.read(cache, [tap[:, first : first + count] for tap in taps], zero + count)
    hidden, _ = head.predict(target, cache, zero + TEXT[ANCHOR], head.length, zero + head.length)
    return head.follow_text(target, hidden[:, None], previous[None, None])


def assert_matches(head, name, native=None):
    wanted = expected(name)
    logits, confidence = one_block(target_on(native), head, wanted["previous"])
    spread = np.full((head.length, VOCAB), -np.inf)
    spread[:, slice(None) if head.token_ids is None else head.token_ids] = logits[0, 0]
    if head.transition and head.transition.candidates:
        spread[np.isinf(wanted["log_probs"])] = -np.inf
    np.testing.assert_allclose(jax.nn.log_softmax(spread), wanted["log_probs"], atol=2e-4)
    assert (confidence is None) == ("confidence" not in wanted)
    if confidence is not None:
        np.testing.assert_allclose(
            jax.nn.sigmoid(confidence[0, 0]), wanted["confidence"], atol=1e-4
        )


@pytest.mark.parametrize(
    ("name", "native"),
    [
        pytest.param(
            name, None, marks=() if name in ("zlab-dflash2", "speculators-gated") else slow
        )
        for name in HEADS
    ]
    + [
        pytest.param(name, False, marks=slow)
        for name in ("zlab-sliding", "zlab-dflash2", "speculators-rnn")
    ],
)
def test_logits_match_the_reference_packages(name, native):
    assert_matches(load(name, native).heads, name, native)


def relabelled(folder, architecture, nested=False, **changes):
    """The vanilla DSpark head of speculators, with the config of a layout that has no oracle."""
    shutil.copytree(FIXTURES / "speculators-vanilla", folder)
    config = json.loads((folder / "config.json").read_text())
    own = {key: config[key] for key in ("mask_token_id", "markov_rank", "enable_confidence_head")}
    own["target_layer_ids"] = [tap - 1 for tap in config["aux_hidden_state_layer_ids"]]
    flat = config["transformer_layer_config"] | {"architectures": [architecture], "block_size": 5}
    flat |= {"dflash_config": own | changes} if nested else own | changes
    (folder / "config.json").write_text(json.dumps(flat | {"num_target_layers": 5}))
    return folder


@pytest.mark.parametrize(
    "layout",
    [
        dict(architecture="Qwen3DSparkModel", partial_rotary_factor=0.25),
        dict(architecture="DSparkDraftModel", nested=True, projector_type="dspark"),
    ],
    ids=["DeepSpec", "SpecForge"],
)
def test_the_other_layouts_give_the_same_head(tmp_path, layout):
    head, same = load(relabelled(tmp_path / "head", **layout)).heads, load("speculators-vanilla")
    assert head.target.layers == 5
    assert dataclasses.replace(head.config, stack=same.heads.config.stack) == same.heads.config
    assert [head.config.layer(i).mixer.window for i in (0, 1)] == [32, None]
    head = dataclasses.replace(head, target=same.heads.target, config=same.heads.config)
    assert jax.tree.all(jax.tree.map(np.array_equal, head, same.heads))


def rounds(drafter, target=None):
    """The reference takes the first token from its prefill, so here that belongs to the prompt."""
    target = target or target_on()
    first = specdec.generate(target, PROMPTS, max_new_tokens=NEW_TOKENS)
    prompts = [each.prompt_tokens + each.tokens[:1] for each in first]
    results = specdec.generate(target, prompts, drafter=drafter, max_new_tokens=NEW_TOKENS - 1)
    assert [each.tokens for each in results] == [each.tokens[1:] for each in first]
    return [each.stats.rounds for each in results]


@slow
@pytest.mark.parametrize("name", ["zlab-dflash", "zlab-dflash2"])
def test_a_greedy_chain_needs_as_many_rounds_as_the_reference_loop(name):
    assert rounds(load(name, branching=1)) == expected(name)["rounds"].tolist()


@slow
def test_taps_that_are_off_by_one_layer_need_more_rounds():
    shifted = load("zlab-dflash", branching=1, taps=(0, 2))
    assert sum(rounds(shifted)) > sum(expected("zlab-dflash")["rounds"])


def test_a_shortlist_gets_the_targets_own_noise():
    noise, positions = specdec.Noise.from_seeds(jnp.arange(2)), jnp.array([3, 700])
    ids = np.array([[0, 5, 999], [998, 1, 1]])
    whole = np.take_along_axis(np.asarray(noise.gumbel(positions, 1000)), ids, 1)
    np.testing.assert_allclose(jax.jit(gumbel_at)(noise, positions, ids), whole, atol=1e-5)


@slow
def test_a_tree_accepts_more_than_the_chain():
    tree = load("zlab-dflash2", nodes=16)
    assert sum(rounds(tree)) < sum(expected("zlab-dflash2")["rounds"])


@slow
def test_a_sampled_tree_keeps_the_targets_distribution_under_rejection():
    """Two samples of the first two tokens, both of which a round can draft."""
    size, sampling = 2048, specdec.Sampling(temperature=1.5, top_k=4)

    def sample(seed, **options):
        options |= dict(sampling=sampling, max_new_tokens=3, seed=seed, batch_size=256)
        results = specdec.generate(target_on(), [PROMPTS[0]] * size, **options)
        pairs = [each.tokens[0] * VOCAB + each.tokens[1] for each in results]
        return np.bincount(pairs, minlength=VOCAB**2), Stats.pooled([r.stats for r in results])

    drafter = load("speculators-gated", branching=3, nodes=4)
    (ours, stats), (plain, _) = (
        sample(0, drafter=drafter, verifier=verifiers.Rejection()),
        sample(size),
    )
    assert stats.accepted > size / 20
    seen = ours + plain > 0
    # A chi-squared variable of 15 degrees of freedom exceeds 57 once in a million times.
    assert seen.sum() <= 16 and ((ours - plain)[seen] ** 2 / (ours + plain)[seen]).sum() < 57


@slow
def test_the_confidence_head_cuts_a_chain_before_its_first_unsure_token():
    name, prompt = "speculators-rnn", TEXT[: ANCHOR + 1]
    drafter = load(name, branching=1)

    def first_proposal(threshold):
        cut = dataclasses.replace(drafter, min_confidence=threshold)
        return next(
            iter(specdec.rounds(target_on(), prompt, drafter=cut, max_new_tokens=9, eager=False))
        ).guesses

    whole = first_proposal(0)
    logits, confidence = one_block(target_on(), drafter.heads, np.array([prompt[-1], *whole[:-1]]))
    assert whole == logits[0, 0].argmax(-1).tolist()
    confidence = np.asarray(jax.nn.sigmoid(confidence[0, 0]))
    assert first_proposal(float(confidence.min()) + 1e-4) == whole[: confidence.argmin()]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (dict(architectures=["Gemma4DSparkModel"]), "Gemma4DSparkModel"),
        (dict(architectures=["DominoDraftModel"]), "DominoDraftModel"),
        (dict(speculators_model_type="xpress"), "xpress"),
        (dict(projector_type="domino"), "projector_type.*domino"),
        (dict(rope_is_neox_style=False), "rope_is_neox_style"),
        (dict(dflash_config={"attention_value_scale": 0.5}), "attention_value_scale"),
        (dict(is_neox_style=False), "is_neox_style"),
        (dict(dflash_config={"shift_label": False}), "dflash_config.shift_label"),
        (dict(new_trick=0), "new_trick"),
        (dict(num_attention_heads=1), "gated queries"),
        (dict(markov_head_type="gru"), "markov_head_type"),
        (dict(markov_rank=0), "no place for .*markov"),
        (dict(mask_token_id=None), "mask_token_id is missing"),
        (dict(target_layer_ids=[1, 7]), "has 5 layers"),
        (dict(num_target_layers=28), "depth of 28"),
    ],
)
def test_a_head_that_cannot_run_is_refused_by_name(tmp_path, changes, complaint):
    folder = relabelled(tmp_path / "head", "Qwen3DSparkModel")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(SpecdecError, match=complaint):
        load(folder)


@pytest.mark.parametrize(
    ("tensor", "complaint"),
    [("attention_sink_bias", "attention sinks"), ("qkv_proj.weight", "fused qkv_proj")],
)
def test_other_attention_is_recognised_by_its_tensors(tmp_path, tensor, complaint):
    folder = shutil.copytree(FIXTURES / "ours", tmp_path / "head")
    edit_tensors(folder, lambda found: found | {f"layers.0.self_attn.{tensor}": np.zeros(2, "f")})
    with pytest.raises(SpecdecError, match=complaint):
        load(folder)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (dict(length=5), "length must be from 1 to 4"),
        (dict(min_confidence=0.5), "no confidence head"),
        (dict(branching=0), "branching"),
    ],
)
def test_settings_that_the_head_cannot_serve_are_refused(options, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        load("zlab-dflash", **options)


def test_z_labs_heads_get_gemmas_embedding_as_transformers_scales_it():
    plain = target_on()
    gemma = dataclasses.replace(plain, config=dataclasses.replace(plain.config, embedding_scale=4))
    nodes = Nodes.chain(jnp.array([TEXT]), jnp.array([0]), jnp.array([len(TEXT)]))
    for name, factor in {"zlab-dflash": 4, "speculators-dflash": 1}.items():
        head = drafters.load(FIXTURES / name, gemma, quantize=None).heads
        np.testing.assert_allclose(head.embed(gemma, nodes), factor * plain.embed(nodes))


@pytest.mark.parametrize(
    ("name", "own", "layers"),
    [
        ("zlab-dflash", dict(causal=True), [(None, True)] * 2),
        ("zlab-sliding", dict(causal=False), [(6, False), (None, False)]),
        ("zlab-dflash", dict(use_swa=True, swa_window_size=9), [(9, False)] * 2),
        ("zlab-sliding", dict(use_swa=True, swa_window_size=9), [(9, True), (None, False)]),
    ],
)
def test_windows_and_masks_follow_vllms_keys(name, own, layers):
    config = json.loads((FIXTURES / name / "config.json").read_text())
    config["dflash_config"] |= own
    mixers = [layer.mixer for layer in read_head(config, 5).head.config.stack]
    assert [(mixer.window, mixer.is_causal) for mixer in mixers] == layers


def test_tensors_overrule_a_configs_sizes(tmp_path):
    folder = shutil.copytree(FIXTURES / "zlab-dflash", tmp_path / "head")
    copied = dict(num_hidden_layers=36, layer_types=["full_attention"] * 36, intermediate_size=99)
    edit_json(folder / "config.json", drop=["head_dim"], attention_bias=False, **copied)
    assert jax.tree.all(jax.tree.map(np.array_equal, load(folder), load("zlab-dflash")))
