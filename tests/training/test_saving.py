"""What is exported is what transformers would have saved."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import specdec
from specdec import training
from specdec.checkpoints.export import export
from specdec.checkpoints.saved import save_heads, write_manifest
from specdec.contracts import ModelInfo
from specdec.models.heads import MedusaHeads
from specdec.text.tokenizer import Tokenizer
from tests.checkpoints import edit_json, reference_logits, write_checkpoint, write_tokenizer
from tests.models.passes import TOKENS, full_pass
from tests.training import tiny

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text", "phi3", "gpt2", "gpt_neox"])
def test_exporting_undoes_loading(tmp_path, family):
    original = write_checkpoint(tmp_path / "original", family)
    export(specdec.load(original, native=False), tmp_path)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, original))
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"kind": "mine", "class": "my.heads.Mine"}, r"not been imported.*my\.heads\.Mine"),
        ({"kind": "mine", "drop": ["class"]}, "'mine', whose class has not been imported"),
        ({"settings": {"newer": 1}}, "does not fit this version.*newer"),
    ],
)
def test_valid_heads_that_cannot_be_built_are_not_called_damaged(tmp_path, entries, message):
    model = tiny.model()
    declared = MedusaHeads({}, model.config).declare()
    params = jax.tree.map(lambda parameter: np.zeros(parameter.shape[::-1]), declared)
    save_heads(MedusaHeads(params, model.config), model, tmp_path)
    write_manifest(tmp_path, finished=True)
    edit_json(tmp_path / "heads.json", **entries)
    with pytest.raises(specdec.SpecdecError, match=message) as raised:
        specdec.load(tmp_path)
    assert "delete" not in str(raised.value)


def test_transformers_gives_a_fresh_models_logits_and_tokens(tmp_path):
    source = write_tokenizer(tmp_path, chat_template="<s>{{ messages[0].content }}!")
    info = ModelInfo(tokenizer=Tokenizer.from_folder(source), eos_ids=(2,))
    model = training.fresh_model(tiny.model(vocab_size=101, tied_head=True).config, info)
    (folder := tmp_path / "saved").mkdir()
    export(model, folder)
    tokens, chat = TOKENS[:, :24], [{"role": "user", "content": "a b"}]
    np.testing.assert_allclose(
        reference_logits(folder, tokens), full_pass(model, tokens), atol=1e-4
    )
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat)
    loaded = specdec.load(folder).info
    assert (
        theirs["input_ids"]
        == loaded.tokenizer.encode_chat(chat)
        == info.tokenizer.encode_chat(chat)
    )
    assert loaded.eos_ids == (2,)
