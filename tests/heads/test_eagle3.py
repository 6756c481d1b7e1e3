"""EAGLE-3 heads against what speculators computed for them. See write_files.py."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import specdec
from specdec import SpecdecError, drafters, training
from specdec.checkpoints.heads import read_head
from specdec.checkpoints.tensors import list_tensors
from specdec.contracts import ModelInfo
from specdec.contracts.model import ModelWrapper
from specdec.decoding.statistics import Stats
from specdec.models import random_transformer
from specdec.testing import check_taps
from tests.checkpoints import edit_json, edit_tensors
from tests.heads import tiny
from tests.heads.tiny import CHAIN, FILES, PROMPTS, STEPS, TEXT, answers
from tests.models.passes import need_kernels

LOGITS = load_file(FILES / "logits.safetensors")
slow = pytest.mark.slow


def assert_logits_match(drafter, target, name):
    root = len(TEXT) - STEPS
    wanted = np.concatenate([LOGITS[name][0, :root], LOGITS[name][1:, root - 1]])
    found = tiny.chain_logits(drafter.heads, target, TEXT)
    # The reference is a training pass, whose window stays at the root instead of following a draft.
    end = root if drafter.heads.config.window(0) else None
    np.testing.assert_allclose(found[:end], wanted[:end], atol=1e-4)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FILES / "trained", tmp_path / "head")


@pytest.mark.parametrize(
    ("name", "native"),
    [("trained", None), pytest.param("3.1", False, marks=slow)]
    + [pytest.param(name, None, marks=slow) for name in ("qwen3", "3.1", "joint", "ours")],
)
def test_logits_are_the_references(name, native):
    target = tiny.target(native=native)
    assert_logits_match(drafters.load(FILES / name, target, quantize=None), target, name)


# These packages cannot run here, so their layouts are made from speculators' by renaming.
FLAT = {
    "official": ("trained", {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 28}),
    "specforge": (
        "trained",
        {
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
        },
    ),
    "angelslim": (
        "trained",
        {"architectures": ["Eagle3LlamaForCausalLM"], "tie_word_embeddings": True},
    ),
    "deepspec": (
        "qwen3",
        {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [-1, 4, 0, 1, 3]},
    ),
}


@pytest.mark.parametrize("layout", FLAT)
def test_flat_layouts_give_the_same_head(layout, tmp_path):
    name, entries = FLAT[layout]
    folder = shutil.copytree(FILES / name, tmp_path / "head")
    config = json.loads((folder / "config.json").read_text())["transformer_layer_config"]
    (folder / "config.json").write_text(json.dumps(config | entries))
    if layout != "deepspec":
        edit_tensors(folder, lambda old: {k.replace("layers.0", "midlayer"): old[k] for k in old})
    flat, nested = (drafters.load(each, tiny.target()) for each in (folder, FILES / name))
    assert jax.tree.all(jax.tree.map(np.array_equal, flat, nested))


@slow
def test_a_chain_needs_the_references_rounds_and_only_with_the_right_taps():
    target, wanted = tiny.target(), tiny.expected("rounds")
    results = answers(target, drafters.load(FILES / "trained", target, **CHAIN))
    assert [[*r.prompt_tokens, *r.tokens] for r in results] == tiny.expected("texts")
    assert [result.stats.rounds for result in results] == wanted
    assert sum(wanted) < 0.5 * len(PROMPTS) * tiny.NEW_TOKENS
    shifted = answers(target, drafters.load(FILES / "trained", target, taps=(1, 2, 3), **CHAIN))
    assert sum(result.stats.rounds for result in shifted) > sum(wanted)


@slow
def test_a_tree_sees_the_states_of_training_and_the_noise_of_its_target():
    target, model = tiny.target(), tiny.target(native=False)
    drafter = drafters.load(FILES / "trained", target, length=STEPS)
    check_taps(drafter, target, model, PROMPTS)
    with pytest.raises(AssertionError, match="Tap 2 at position 0 differs"):
        check_taps(drafter, target, random_transformer(model.config, native=False), PROMPTS)

    # So hot that the noise decides, and only noise at the target's own ids predicts it.
    hot, drafter = specdec.Sampling(100.0), drafters.load(FILES / "trained", target, **CHAIN)
    plain, drafted = (answers(target, each, sampling=hot) for each in (None, drafter))
    assert [result.tokens for result in drafted] == [result.tokens for result in plain]
    assert Stats.pooled([result.stats for result in drafted]).tokens_per_round > 2


@slow
def test_the_check_finds_taps_that_are_misplaced_after_the_prompt():
    @specdec.pytree
    class Late(specdec.DrafterWrapper):
        def init(self, context):
            return self.drafter.init(context), context.history.length

        def propose(self, state, context):
            shift = (context.history.length > state[1]).any().astype(int)
            states = tuple(jax.numpy.roll(x, shift, 2) for x in context.hidden.states)
            hidden = dataclasses.replace(context.hidden, states=states)
            proposal, own = self.drafter.propose(
                state[0], dataclasses.replace(context, hidden=hidden)
            )
            return proposal, (own, state[1])

    target = tiny.target()
    drafter = Late(drafters.Eagle(drafters.load(FILES / "trained", target).heads, 2, 2, 1, 1))
    with pytest.raises(AssertionError, match="place the taps differently"):
        check_taps(drafter, target, tiny.target(native=False), PROMPTS)


@slow
def test_it_merges_with_lookup_under_rejection_sampling():
    target = tiny.target()
    head = drafters.load(FILES / "trained", target, quantize="int4", length=STEPS)
    merged = drafters.Merge([head, drafters.Lookup()])
    results = answers(target, merged, verifier=specdec.verifiers.Rejection())
    assert [[*r.prompt_tokens, *r.tokens] for r in results] == tiny.expected("texts")
    assert Stats.pooled([result.stats for result in results]).tokens_per_round > 2


@specdec.pytree
class Lender(ModelWrapper):
    """A target that shows only what the `Model` contract has."""

    vocab_size = 32

    def extend(self, cache, nodes, taps=()):
        return self.model.extend(cache, nodes, taps)

    def embed(self, nodes, *, raw=False):
        return self.model.embed(nodes, raw=raw)

    def logits(self, hidden, count=None, *, raw=False):
        return self.model.logits(hidden, count, raw=raw)


def test_a_head_without_tables_borrows_the_targets(tmp_path):
    folder = shutil.copytree(FILES / "joint", tmp_path / "head")
    tables = ("embed_tokens.weight", "lm_head.weight")
    edit_tensors(folder, lambda old: {k: old[k] for k in old if k not in tables})
    target = tiny.target()
    drafter = drafters.load(folder, target, quantize=None)
    assert not {"embedding", "head"} & drafter.heads.params.keys()
    assert_logits_match(drafter, target, "joint")
    lender = Lender(target)
    assert_logits_match(drafters.load(folder, lender, quantize=None), lender, "joint")

    need_kernels()
    for quantize, form in (("auto", "int8"), ("int4", "int4")):
        copied, own = (
            drafters.load(each, target, quantize=quantize).heads.params["head"]["weight"]
            for each in (folder, FILES / "joint")
        )
        assert copied.format == form
        np.testing.assert_array_equal(copied.panels, own.panels)


def test_load_gives_the_drafter_that_fits():
    target, released = tiny.target(), FILES.parents[1] / "released" / "files"
    chain = drafters.load(FILES / "trained", target, length=9, branching=1)
    assert (type(chain), chain.slots, chain.depth, chain.branches) == (drafters.Eagle, 9, 9, False)
    assert drafters.load(FILES / "target", target, nodes=5).slots == 5
    assert type(drafters.load(FILES / "target", target, branching=1)) is drafters.DraftModel
    base = specdec.load(released / "base")
    assert type(drafters.load(released / "medusa", base)) is drafters.Medusa
    assert type(drafters.load(released / "eagle", base)) is drafters.Eagle
    with pytest.raises(SpecdecError, match=r"no option 'depth'.*length"):
        drafters.load(FILES / "trained", target, depth=3)
    with pytest.raises(SpecdecError, match=r"is an EAGLE-3 head.*drafters\.load"):
        specdec.load(FILES / "trained")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"width": 32}, "a width of 16"),
        ({"vocab_size": 40}, "a vocabulary of 32"),
        ({"layers": 3}, r"after \[2, 3, 4\] layers.* has 3 layers"),
    ],
)
def test_a_target_of_another_shape_is_refused(change, complaint):
    other = random_transformer(dataclasses.replace(tiny.target().config, **change))
    with pytest.raises(SpecdecError, match=complaint):
        drafters.load(FILES / "trained", other)


def test_a_target_is_known_by_its_name_or_its_weights(copy):
    def named(name):
        return dataclasses.replace(tiny.target(), info=ModelInfo(name))

    edit_json(copy / "config.json", speculators_config={"verifier": {"name_or_path": "a/Tiny-1"}})
    drafters.load(copy, named("mirror/tiny-1-tuned"))
    other = random_transformer(tiny.target().config)
    for folder, target in ((copy, named("a/Tiny-2")), (FILES / "ours", other)):
        with pytest.raises(SpecdecError, match=r"(was made|were trained) for .*strict=False"):
            drafters.load(folder, target)
        drafters.load(folder, target, strict=False)
    with pytest.raises(SpecdecError, match="does not give"):
        drafters.load(copy, specdec.testing.TableModel.repetitive())


@pytest.mark.parametrize(
    ("ids", "taps"),
    [
        ([1, 17, 32], (2, 18, 33)),
        ([2, 18, 33], (2, 18, 33)),
        ([24, 30, 36], (24, 30, 36)),
        ([3, 10, 20], (4, 11, 21)),
    ],
)
def test_specforges_key_is_read_in_either_numbering(ids, taps):
    config = json.loads((FILES / "trained" / "config.json").read_text())["transformer_layer_config"]
    config |= FLAT["specforge"][1] | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": ids}}
    assert read_head(config, 36).head.taps == taps


def as_specforges(folder, **entries):
    config = json.loads((FILES / "trained" / "config.json").read_text())["transformer_layer_config"]
    (folder / "config.json").write_text(json.dumps(config | FLAT["specforge"][1] | entries))
    return folder


def test_specforges_norm_output_switches_only_the_norm_before_the_logits(copy):
    features, target = np.float32([[np.arange(16)]]), tiny.target()
    on, off = (
        drafters.load(as_specforges(copy, norm_output=x), target).heads for x in (True, False)
    )
    for head, read in ((on, on.normalize("final_norm", features)), (off, features)):
        np.testing.assert_array_equal(head.own_features(features), features)
        np.testing.assert_allclose(head.logits(target, features), head.project(target, read))


def test_taps_in_a_doubtful_numbering_must_be_given(copy):
    own = {"eagle_aux_hidden_state_layer_ids": [0, 1, 3], "use_last_layernorm": True}
    as_specforges(copy, eagle_config=own)
    with pytest.raises(SpecdecError, match=r"taps=\(0, 1, 3\) or taps=\(1, 2, 4\)"):
        drafters.load(copy, tiny.target())
    assert drafters.load(copy, tiny.target(), taps=(0, 1, 3)).heads.taps == (0, 1, 3)


def test_a_depth_that_was_copied_from_the_target_does_no_harm(copy):
    heads = as_specforges(copy, num_hidden_layers=40), FILES / "trained"
    assert jax.tree.all(
        jax.tree.map(np.array_equal, *(drafters.load(x, tiny.target()) for x in heads))
    )


def test_logit_scale_multiplies_the_logits(copy):
    edit_json(copy / "config.json", logit_scale=0.5)
    features = np.ones((1, 1, 16), np.float32)
    halved, whole = (
        drafters.load(each, tiny.target()).heads.logits(None, features)
        for each in (copy, FILES / "trained")
    )
    np.testing.assert_allclose(2 * halved, whole)


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ({"speculators_model_type": "peagle"}, "kind 'peagle', which is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantized by another tool"),
        ({"eagle_aux_hidden_state_layer_ids": "2,3"}, "a list of layer numbers"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 3]}, "'fc.weight' has shape"),
        ({"parallel_drafting": False}, "'parallel_drafting' is False"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm must be true"),
        ({"fc_norm": True}, "lacks 'fc_norm.0.weight'"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copy, entries, complaint):
    edit_json(copy / "config.json", **entries)
    with pytest.raises(SpecdecError, match=complaint):
        drafters.load(copy, tiny.target())


def test_damaged_and_pickled_heads_are_refused(copy):
    edit_tensors(copy, lambda old: old | {"d2t": old["d2t"] + 9})
    with pytest.raises(SpecdecError, match="does not name 28 different tokens"):
        drafters.load(copy, tiny.target())
    edit_tensors(copy, lambda old: {name: old[name] for name in old if name != "d2t"})
    with pytest.raises(SpecdecError, match="needs a tensor 'd2t'"):
        drafters.load(copy, tiny.target())
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(SpecdecError, match=r"only as pickle files.*save_file"):
        drafters.load(copy, tiny.target())


def test_a_model_may_have_fields_named_like_the_optional_methods():
    @specdec.pytree
    class Bigram(specdec.Model):
        logits: np.ndarray
        size: int

    assert [field.default for field in dataclasses.fields(Bigram)] == [dataclasses.MISSING] * 2
    with pytest.raises(SpecdecError, match=r"does not implement `Model\.embed`"):
        specdec.testing.TableModel.repetitive().embed(None)


@slow
def test_training_time_test_gives_the_references_logits_in_a_packed_row():
    model, row = tiny.target(native=False), training.Row(24, 24)
    row.add([*TEXT[:6], 1, 2, 3])  # A branch, and another text, which it must not see.
    row.add([31, 4, 5])
    row.mark("answer", row.add(TEXT)[1:])
    head = drafters.load(FILES / "trained", model).heads

    @jax.jit
    def unrolled(objective, head, batch):
        features, holds = objective.unrolled(head, batch, batch.taps(objective.model, head.taps))
        return head.logits(model, features[:, 0]), holds[:, 0]

    batch = training.Batch.of([row], {"answer": 0})
    logits, holds = unrolled(training.Eagle3(model, depth=STEPS), head, batch)
    for step, wanted in enumerate(LOGITS["trained"]):
        assert np.flatnonzero(holds[step]).tolist() == [*range(step, len(TEXT) - 1)]
        found = logits[step, step : len(TEXT) - 1]
        np.testing.assert_allclose(found, wanted[: len(found)], atol=1e-4)


@slow
def test_a_head_trains_from_recorded_taps_into_the_layout_that_the_reference_loads(tmp_path):
    model, target = tiny.target(native=False), tiny.target()
    examples = [training.Example(text[:5], text[5:]) for text in tiny.expected("texts")]
    objective = training.Eagle3(model, depth=STEPS).with_vocabulary(examples, 28)
    recorded = training.record_taps(target, examples, tmp_path / "taps", objective.taps)
    settings = training.Settings(steps=250, length=32, learning_rate=2e-2)
    live, stored = (
        training.stream.Stream(objective, each, settings).take(0)[0]
        for each in (examples, recorded)
    )
    live, stored = (jax.tree.map(lambda x: x[0], batch) for batch in (live, stored))
    for ours, theirs in zip(*(b.taps(model, (2, 7)) for b in (stored, live)), strict=True):
        np.testing.assert_allclose(ours[:, :28], theirs[:, :28], rtol=2**-8, atol=1e-4)
    with pytest.raises(SpecdecError, match=r"reads the taps \[1\]"):
        stored.taps(model, [1])
    with pytest.raises(SpecdecError, match="all have recorded taps"):
        training.train(objective, [*recorded, *examples], tmp_path / "head", settings)
    other = training.Eagle3(random_transformer(model.config, native=False))
    with pytest.raises(SpecdecError, match="has other weights"):
        training.train(other, recorded, tmp_path / "head", settings)

    folder = training.train(objective, recorded, tmp_path / "head", settings)
    results = answers(target, drafters.load(folder, target, **CHAIN))
    assert Stats.pooled([result.stats for result in results]).tokens_per_round > 2.5

    def layout(folder):
        config = json.loads((folder / "config.json").read_text())
        del config["specdec_trained_for"], config["speculators_config"]["verifier"]["name_or_path"]
        return config, {name: (x.shape, x.dtype) for name, x in list_tensors(folder).items()}

    assert layout(folder) == layout(FILES / "ours")
