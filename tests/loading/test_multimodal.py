"""The text model inside a multimodal checkpoint."""

import json
import shutil

import jax
import numpy as np
import pytest

from specdec.checkpoints.export import export
from specdec.checkpoints.families import FAMILIES, llama, read_blueprint
from specdec.checkpoints.loading import load
from specdec.errors import SpecdecError
from tests import checkpoints
from tests.checkpoints import edit_json, edit_tensors, reference_logits, write_checkpoint
from tests.models.passes import TOKENS


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gemma3"), "gemma3")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def respell(prefix):
    def change(tensors):
        text = {
            k.partition("language_model.")[2].removeprefix("model."): tensors[k] for k in tensors
        }
        assert "" in text, "The checkpoint has no tower."
        # Loading would refuse any of these if it looked at them.
        unread = "model.visual.weight", "model.language_model.visual.weight", "mtp.fc.weight"
        others = dict.fromkeys(unread, np.ones(3, np.int8))
        return {prefix + name: values for name, values in text.items() if name} | others

    return change


@pytest.mark.parametrize(
    "prefix", ["model.language_model.", "language_model.model.", "model." + 3 * "language_model."]
)
def test_only_the_text_model_is_read_under_any_prefix(original, folder, prefix):
    edit_tensors(folder, respell(prefix))
    jax.tree.map(np.testing.assert_array_equal, load(folder).params, load(original).params)


def test_eos_ids_come_from_the_outer_config_or_else_the_inner(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=[4, 5])
    assert load(folder).info.eos_ids == (4, 5)
    edit_json(folder / "config.json", eos_token_id=None)
    assert load(folder).info.eos_ids == (2,)


def test_an_export_is_the_text_model_alone(original, tmp_path):
    model = load(original, native=False)
    export(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "gemma3_text"
    assert load(tmp_path).config == model.config
    expected = reference_logits(original, TOKENS)
    np.testing.assert_allclose(reference_logits(tmp_path, TOKENS), expected, atol=5e-5)


def test_a_text_config_that_leaves_most_fields_out():
    import transformers

    text = dict(hidden_size=2560, intermediate_size=10240, num_hidden_layers=34)
    text |= dict(sliding_window=1024, rope_scaling={"rope_type": "linear", "factor": 8.0})
    short = {"model_type": "gemma3", "text_config": text}
    blueprint = read_blueprint(short)
    assert blueprint == read_blueprint(transformers.Gemma3Config(text_config=text).to_dict())
    distinct = jax.tree.leaves(blueprint.recipes())
    assert sum(recipe.parameter.size for recipe in distinct) == 3_880_263_168


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"text_config": None}, "text_config must be an object"),
        ({"quantization_config": {"quant_method": "hqq"}}, "another tool"),
        ({"architectures": ["Gemma3ForSequenceClassification"]}, "not a causal"),
    ],
)
def test_the_outer_config_can_rule_a_checkpoint_out(fields, message):
    with pytest.raises(SpecdecError, match=message):
        read_blueprint({"model_type": "gemma3", "text_config": {}} | fields)


def test_a_family_accepts_a_quantization_by_reading_it(monkeypatch):
    def read(fields):
        fields.section("quantization_config").choice("quant_method", {"mine": None})
        return llama.read(fields)

    monkeypatch.setitem(FAMILIES, "llama", read)
    config = {"model_type": "llama", "quantization_config": {"quant_method": "mine"}}
    assert read_blueprint(config | checkpoints.SETTINGS["llama"]).vocab_size == checkpoints.VOCAB
