"""Rolling back Mamba and Jamba. The tests of the families compare them with transformers."""

import dataclasses

import jax
import numpy as np
import pytest

import specdec
from specdec import Nodes, SpecdecError, drafters, ops
from specdec.checkpoints.families import read_blueprint
from specdec.models import MambaConfig, Transformer, random_transformer
from specdec.models.placement import Placement
from specdec.testing import check_model
from tests.checkpoints import SETTINGS, write_checkpoint
from tests.models.passes import TOKENS, extend, text_nodes

CHUNK = 128


def test_a_rejected_token_leaves_no_trace(tmp_path):
    model = specdec.load(write_checkpoint(tmp_path, "jamba"))
    check_model(model, tolerance=0 if ops.native_available() else 1e-4)


@pytest.mark.slow
def test_it_drafts_for_itself_with_a_drafter_of_its_own(tmp_path):
    """The draft takes tokens back between commits. If its state kept them, it would guess wrong."""
    model = specdec.load(write_checkpoint(tmp_path, "mamba", num_hidden_layers=1))
    drafter = drafters.DraftModel(model, drafter=drafters.Jacobi(block=2))
    options = dict(sampling=specdec.Sampling(1), seed=0, max_new_tokens=40, eos_ids=())
    for result in specdec.generate(model, [[5, 17, 40, 3] * 3, [7]], drafter=drafter, **options):
        assert len(set(result.tokens)) > 10
        assert result.stats.accepted == result.stats.drafted == 32


@pytest.mark.slow
def test_xla_reads_a_chain_in_chunks_and_goes_on_from_there():
    """The second long pass starts inside a chunk, and the rows have different lengths."""
    model = random_transformer(MambaConfig(vocab_size=101, layers=1), native=False)
    slots, start = np.tile(np.arange(40), (2, 1)), np.array([0, 0])
    cache = model.init_cache(2, 0, 40)
    # Without the promise of a chain, the scan takes single steps.
    stepwise = dataclasses.replace(text_nodes(TOKENS), is_chain=False)
    expected = np.asarray(extend(model, cache, stepwise)[0])
    for width, counts in ((20, [[19, 3], [18, 0], [0, 20]]), (2, [[2, 2]])):
        for count in np.array(counts):
            own = np.minimum(start[:, None] + np.arange(width), 39)
            tokens = np.take_along_axis(TOKENS, own, 1)
            logits, cache = extend(model, cache, Nodes(tokens, own, slots - 1, start, count, True))
            for row in range(2):
                live = own[row, : count[row]]
                np.testing.assert_allclose(logits[row, : len(live)], expected[row, live], atol=1e-4)
            start = start + count


@pytest.mark.parametrize("native", [None, pytest.param(False, marks=pytest.mark.slow)])
def test_a_chunk_of_the_prompt_keeps_no_state_for_each_token(native):
    sizes = dict(vocab_size=8, hidden_size=256, num_hidden_layers=1, state_size=64)
    blueprint = read_blueprint({"model_type": "mamba"} | sizes)
    placement = Placement.choose(None, None, native, None, False, False)
    params = jax.tree.map(lambda r: placement.abstract(r.parameter, "float32"), blueprint.recipes())
    model = Transformer(params, blueprint.config, placement.precision.native)
    cache = jax.eval_shape(lambda model: model.init_cache(1, 10**6, CHUNK), model)
    nodes = text_nodes(np.zeros((1, CHUNK), np.int32))
    memory = extend.lower(model, cache, nodes).compile().memory_analysis()
    state = 4 * 2 * 256 * 64
    assert (
        memory.temp_size_in_bytes + memory.output_size_in_bytes
        < (32 if model.native else 96) * state
    )


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("mamba", {"hidden_act": "relu"}, "silu"),
        ("mamba", {"time_step_rank": "low"}, "time_step_rank"),
        ("mamba", {"conv_kernel": 1}, "conv_size"),
        ("mamba2", {}, "'mamba2' is not supported.*mamba, jamba"),
        ("jamba", {"attn_layer_offset": 2}, "attn_layer_offset must be from 0 to 1"),
        ("jamba", {"sliding_window": 8}, "sliding_window"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(family, fields, message):
    with pytest.raises(SpecdecError, match=message):
        read_blueprint({"model_type": family} | SETTINGS.get(family, {}) | fields)
