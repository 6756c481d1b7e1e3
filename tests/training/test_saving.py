"""What is exported is what transformers would have saved."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import specdec
from specdec import training
from specdec.contracts import ModelInfo
from specdec.io.export import export
from specdec.io.tokenizer import Tokenizer
from tests.checkpoints import reference_logits, write_checkpoint, write_tokenizer
from tests.models.passes import TOKENS, full_pass
from tests.training import tiny

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text", "gpt2", "gpt_neox"])
def test_exporting_undoes_loading(tmp_path, family):
    original = write_checkpoint(tmp_path / "original", family)
    export(specdec.load(original, native=False), tmp_path)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, original))
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)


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
