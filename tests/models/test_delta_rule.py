"""Qwen3.5's layers. The tests of the families compare them with transformers."""

import jax
import numpy as np
import pytest

import specdec
from specdec import SpecdecError, training
from specdec.checkpoints.families import read_blueprint
from specdec.checkpoints.tensors import list_tensors
from specdec.early_exit import Calm, EarlyExit, SelfDraft, View
from specdec.models import TransformerConfig, random_transformer
from specdec.models.config import declare_parameters
from specdec.models.delta_rule import DeltaRule, hybrid
from specdec.models.shapes import QWEN3_5_0_8B
from specdec.ops.native import INSTRUCTION_SETS
from specdec.testing import check_model
from tests.checkpoints import SETTINGS, reference_logits, write_checkpoint
from tests.models.passes import TOKENS, commit, extend, full_pass, need_kernels, text_nodes

CHUNK = 128
# Keys and values end in a part of a vector, and the states are large enough for two threads.
MIXER = DeltaRule(conv_size=4, key_heads=2, value_heads=4, key_size=41, value_size=43)
CONFIG = hybrid(TransformerConfig(vocab_size=32, head_norms=True), MIXER, [False, True])
PROMPT = [5, 17, 30, 3, 9]


def test_a_token_has_the_same_bits_in_any_pass():
    need_kernels()
    check_model(random_transformer(CONFIG), length=24, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_int8_keeps_those_bits_and_stays_near_transformers(tmp_path, family):
    need_kernels()
    model = specdec.load(write_checkpoint(tmp_path, family), quantize="int8")
    check_model(model, length=24, tolerance=0)
    expected = reference_logits(tmp_path, TOKENS)
    # The median, since rounding may send a token to another expert.
    assert 0 < np.median(np.abs(full_pass(model, TOKENS) - expected)) < 0.05 * expected.std()


@pytest.mark.slow
def test_xla_rolls_back_and_branches():
    check_model(random_transformer(CONFIG, native=False), length=24, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["xla", *INSTRUCTION_SETS])
def test_a_bushy_tree_scores_each_path_as_its_text(monkeypatch, kernels):
    """Forks lie inside forks, and the second pass hangs its tokens on slots of the first."""
    if kernels != "xla":
        need_kernels()
    monkeypatch.setenv("SPECDEC_KERNELS", kernels)
    model, rng = random_transformer(CONFIG), np.random.default_rng(0)
    tokens, slots = rng.integers(0, 32, (1, 30)), np.arange(30)
    parents, paths = slots // 2 - 1, []
    for slot, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else []), slot])
    depths = np.array([[len(path) - 1 for path in paths]])

    @jax.jit  # A new function, since the instruction set is read while tracing.
    def score(model):
        cache, logits = model.init_cache(1, 0, 30), []
        for own in (slots[:10], slots[10:]):
            place = parents[None], own[:1], np.array([len(own)])
            scores, cache = model.extend(
                cache, specdec.Nodes(tokens[:, own], depths[:, own], *place)
            )
            logits.append(scores.logits[0])
        return logits

    leaves = np.array(paths[14:])
    expected = full_pass(random_transformer(CONFIG, native=False), tokens[0, leaves])
    np.testing.assert_allclose(np.concatenate(score(model))[leaves], expected, atol=2e-4)


@pytest.mark.slow
def test_xla_reads_a_chunk_of_the_prompt_without_a_step_for_each_token():
    """A run of equal tokens has equal keys, which is the hardest system to solve."""
    need_kernels()
    model = random_transformer(CONFIG, native=False)
    text = np.concatenate([np.arange(28), np.full(2 * CHUNK - 28, 7)])[None]
    cache, count = model.init_cache(1, 2 * CHUNK, CHUNK), np.array([CHUNK - 3])
    compiled = extend.lower(model, cache, text_nodes(text[:, :CHUNK])).compile()
    # With the tests' flags, XLA writes a scatter as a loop.
    loops = [line for line in compiled.as_text().splitlines() if " while(" in line]
    assert all('/scatter"' in line for line in loops)
    cache = commit(model, compiled(model, cache, text_nodes(text[:, :CHUNK]))[1], count)
    rest = specdec.Nodes.chain(text[:, CHUNK - 3 : -3], count, count + 3)
    stepwise = full_pass(random_transformer(CONFIG), text)[:, CHUNK - 3 : -3]
    np.testing.assert_allclose(extend(model, cache, rest)[0], stepwise, atol=1e-3)


@pytest.mark.slow
def test_training_scores_every_branch_as_decoding_does():
    model, row = random_transformer(CONFIG, native=False), training.Row(12, 12)
    texts = [[*PROMPT, 1, 2, 3], [*PROMPT, 4, 2, 8]]
    paths = np.array([row.add(text) for text in texts])
    score = jax.jit(lambda model, batch: model.logits(batch.states(model)[-1]))
    logits = np.asarray(score(model, training.Batch.of([row], {})))[0]
    np.testing.assert_allclose(logits[paths], full_pass(model, np.array(texts)), atol=1e-4)


@pytest.mark.slow
def test_it_is_tuned_and_saved_for_transformers(tmp_path):
    base = write_checkpoint(tmp_path / "base", "qwen3_5")
    before = specdec.load(base, native=False)
    settings = training.Settings(steps=12, rows=1, length=12, learning_rate=1e-2)
    examples, text = [training.Example(PROMPT, [7, 8])], np.array([[*PROMPT, 7]])
    out = training.train(training.NextToken(before), examples, tmp_path / "out", settings)
    losses = [record["loss"] for record in training.read_metrics(out)]
    assert losses[-1] < losses[0] / 2
    tuned, untuned = specdec.load(out, native=False), specdec.load(base, native=False)
    for name, module in tuned.params["layers"][0].items():
        assert np.abs(module["weight"] - untuned.params["layers"][0][name]["weight"]).max() > 1e-3
    np.testing.assert_allclose(full_pass(tuned, text), reference_logits(out, text), atol=1e-3)


@pytest.mark.slow
def test_it_drafts_for_itself_and_exits_early():
    model = random_transformer(CONFIG)
    options = dict(sampling=specdec.Sampling(0.7), seed=0, max_new_tokens=24)
    drafter = SelfDraft(View(model, ["1.mlp"]))
    result = specdec.generate(model, PROMPT, drafter=drafter, **options)
    assert result.tokens == specdec.generate(model, PROMPT, **options).tokens
    assert 0 < result.stats.accepted < result.stats.drafted
    later = hybrid(TransformerConfig(vocab_size=32), MIXER, [True, False])
    check_model(EarlyExit(random_transformer(later), Calm(0.3), queue=0), length=12)


def test_the_tiny_checkpoint_is_laid_out_as_the_published_ones(tmp_path):
    names = list_tensors(write_checkpoint(tmp_path, "qwen3_5"))
    assert sum(name.startswith("mtp.") for name in names) == 15
    assert "model.language_model.layers.0.linear_attn.in_proj_qkv.weight" in names
    assert "model.visual.pos_embed.weight" in names


def test_the_shape_for_benchmarks_has_the_published_size():
    parameters = jax.tree.leaves(declare_parameters(QWEN3_5_0_8B))
    assert sum(parameter.size for parameter in parameters) == 752_393_024


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "qwen3_next", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "qwen3_next", "decoder_sparse_step": 2}, "decoder_sparse_step"),
        ({"hidden_act": "relu"}, "silu"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"linear_num_value_heads": 4}, "4 value heads .* cannot share 3"),
        ({"linear_conv_kernel_dim": 1}, "conv_size"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "layer_types"),
        ({"layer_types": ["linear_attention"]}, "a list of 2 entries"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(fields, message):
    with pytest.raises(SpecdecError, match=message):
        read_blueprint({"model_type": "qwen3_5_text"} | SETTINGS["qwen3_5_text"] | fields)
