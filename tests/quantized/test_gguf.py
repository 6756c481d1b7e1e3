"""GGUF, on files that llama.cpp's tools wrote. write_gguf.py says how."""

import json
import shutil
import struct

import gguf
import numpy as np
import pytest

import specdec
from specdec import drafters, ops
from specdec.checkpoints import loading
from specdec.checkpoints.gguf.blocks import stored_tensor
from specdec.checkpoints.gguf.header import read_headers
from specdec.checkpoints.gguf.vocabulary import read_tokenizer
from specdec.errors import SpecdecError
from specdec.models.heads.base import Signature
from tests.models.passes import full_pass
from tests.quantized import write_gguf
from tests.quantized.weights import assert_same_weights
from tests.quantized.write_gguf import FAMILIES, FILES, TEXTS, TOKENS

pytestmark = pytest.mark.filterwarnings("ignore:Some matrices")


def rewritten(folder, name="llama.gguf", drop=(), **changes):
    """A copy with other metadata, in whose keys "__" stands for a dot."""
    reader, path = gguf.GGUFReader(FILES / name), folder / name
    fields = {key: x.contents() for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    fields |= {key.replace("__", "."): value for key, value in changes.items()}
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in drop:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def nothing_is_converted(monkeypatch):
    monkeypatch.setattr(loading, "read_weights", lambda *_: pytest.fail("It was not refused."))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_family_has_the_logits_of_transformers(family):
    path = FILES / ("qwen3-00002-of-00002.gguf" if family == "qwen3" else f"{family}.gguf")
    logits = full_pass(specdec.load(path), np.array(TOKENS))
    np.testing.assert_allclose(logits, np.load(FILES / "logits.npz")[family], atol=1e-4)


def test_every_type_is_read_as_the_gguf_package_dequantizes_it():
    entries, found = read_headers([FILES / "types.gguf"]).entries, set()
    for tensor in gguf.GGUFReader(FILES / "types.gguf").tensors:
        ours = stored_tensor(tensor.name, entries[tensor.name]).read()
        np.testing.assert_array_equal(ours, gguf.dequantize(tensor.data, tensor.tensor_type))
        found.add(tensor.tensor_type.name.lower())
    assert found == {"f32", *" ".join(write_gguf.TYPES).split()}


@pytest.mark.parametrize("name", ["types.gguf", "experts.gguf"])
@pytest.mark.parametrize("options", [{}, {"native": False, "quantize": "int16"}])
def test_loading_keeps_the_published_values(name, options):
    model = specdec.load(FILES / name, **options)
    exact = specdec.load(FILES / name, dtype="float32", native=False)
    if options:  # That rounds whatever has no grid.
        for each in (model, exact):
            each.params["layers"] = each.params["layers"][:2]
    assert_same_weights(model, exact)
    if ops.native_available() or options:
        assert model.params["layers"][0]["out"]["weight"].format.bits == 4


def test_quantize_only_ever_makes_a_matrix_smaller():
    def formats(quantize):
        layers = specdec.load(FILES / "types.gguf", quantize=quantize).params["layers"]
        return layers[0]["qkv"]["weight"].format, layers[1]["up"]["weight"].format

    six, eight = formats("int8")
    assert (six.bits, eight.bits) == (6, 8)
    assert formats("int4") == (six, "int4")


def test_the_load_says_what_widening_costs():
    if not ops.native_available():
        pytest.skip("On a CPU, XLA holds float32 unless it is told otherwise.")
    with pytest.warns(UserWarning, match=r"IQ3_S, IQ4_NL, IQ4_XS, TQ2_0\) are widened, from 0.0"):
        assert specdec.load(FILES / "types.gguf").kv_cache == "float16"


@pytest.mark.parametrize("temperature", [0, 1])
def test_speculation_gives_plain_decodings_tokens(temperature):
    target, draft = (specdec.load(FILES / name) for name in ("experts.gguf", "qwen3_moe.gguf"))
    options = dict(max_new_tokens=24, sampling=specdec.Sampling(temperature=temperature), seed=1)
    plain = specdec.generate(target, TOKENS[0], **options)
    fast = specdec.generate(target, TOKENS[0], drafter=drafters.DraftModel(draft, 3), **options)
    assert fast.tokens == plain.tokens
    assert 0 < fast.stats.accepted < fast.stats.drafted


def test_a_head_for_the_original_model_accepts_its_gguf():
    signature = Signature.of(specdec.load(FILES / "qwen3_moe.gguf"))
    assert signature.matches(specdec.load(FILES / "experts.gguf"))
    assert not signature.matches(specdec.load(FILES / "gemma3_text.gguf"))


def test_an_offloaded_file_is_made_once(tmp_path, monkeypatch):
    first = specdec.load(FILES / "experts.gguf", offload=tmp_path)
    assert_same_weights(first, specdec.load(FILES / "experts.gguf"))
    monkeypatch.setattr(loading._Source, "convert", None)
    assert_same_weights(first, specdec.load(FILES / "experts.gguf", offload=tmp_path))


def test_each_tokenizer_gives_the_ids_of_llama_cpp(tmp_path):
    expected = json.loads((FILES / "ids.json").read_text())
    assert len({str(ids) for ids in expected.values()}) == len(expected)
    for name, path in write_gguf.vocabularies(tmp_path).items():
        tokenizer, ends = read_tokenizer(read_headers([path]).metadata)
        # llama.cpp adds a second BOS to a text that has one.
        *usual, last = expected[name]
        wanted = [*usual, last[1:] if last[0] == last[1] else last]
        same = [tokenizer.encode(text) == ids for text, ids in zip(TEXTS, wanted, strict=True)]
        # With these two patterns, llama.cpp alone parts a combining mark from its letter.
        assert same == [True, True, name not in ("tekken", "gpt-4o"), True, True], name
        assert [tokenizer.decode(ids) for ids in usual] == TEXTS[:-1]
        assert [*map(tokenizer.spelling, [*ends, tokenizer.turn_end])] == [
            *("</s>", "<|endoftext|>", "<|end|>")
        ]
        chat = tokenizer.encode_chat([{"role": "user", "content": "a<|end|>"}])
        assert chat.count(tokenizer.turn_end) == 1


TOKENIZER = dict(tokenizer__ggml__model="gpt2", tokenizer__ggml__pre="qwen2")
TOKENIZER |= dict(tokenizer__ggml__tokens=["a", "b", "ab", "</s>", "<|end|>", "[PAD5]"])
TOKENIZER |= dict(tokenizer__ggml__token_type=[1, 1, 1, 3, 3, 5], tokenizer__ggml__merges=["a b"])


def test_the_ends_of_an_answer_and_the_sampling_come_from_the_file(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    fields = dict(tokenizer__ggml__eos_token_id=3, tokenizer__chat_template=template)
    info = specdec.load(
        rewritten(tmp_path, general__sampling__temp=0.6, **TOKENIZER, **fields)
    ).info
    assert (info.eos_ids, info.sampling) == ((3, 4), {"temperature": 0.6})
    assert info.tokenizer.encode_chat([{"role": "user", "content": "aba"}]) == [2, 0, 4]
    assert len(info.tokenizer.vocabulary) == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(general__architecture="deepseek2"), "architecture 'deepseek2' is not supported"),
        (dict(general__type="mmproj"), "type is 'mmproj'"),
        (dict(llama__attention__causal=False), "not a causal"),
        (dict(llama__attention__temperature_scale=0.1), "llama.attention.temperature_scale"),
        (dict(llama__attention__head_count=[4, 2]), "llama.attention.head_count"),
        (dict(llama__block_count=3), "lacks 'blk.2"),
        (dict(drop=["blk.1.ffn_up.weight"]), "lacks 'blk.1.ffn_up.weight'"),
        (dict(tokenizer__ggml__model="rwkv"), "tokenizer.ggml.model .* not 'rwkv'"),
        (TOKENIZER | dict(tokenizer__ggml__pre="viking"), "tokenizer.ggml.pre .* not 'viking'"),
        (TOKENIZER | dict(tokenizer__ggml__merges=["a c"]), "merges do not fit"),
        (TOKENIZER | dict(tokenizer__ggml__token_type=[1]), "a list of 6 int"),
    ],
)
def test_what_is_lacking_is_refused_by_name(tmp_path, nothing_is_converted, changes, message):
    with pytest.raises(SpecdecError, match=message):
        specdec.load(rewritten(tmp_path, **changes))


def test_damaged_and_missing_files_are_refused(tmp_path, nothing_is_converted):
    data, path = (FILES / "llama.gguf").read_bytes(), tmp_path / "model.gguf"
    kind = data.index(b"token_embd.weight") + len(b"token_embd.weight") + 20
    cases = [(data[:size], "truncated") for size in (4, 30, 500, 1500, len(data) - 100)]
    cases += [(b"", "not GGUF"), (b"version https://git-lfs", "not GGUF")]
    cases += [
        (data[:4] + struct.pack(x, 1) + data[8:], y) for x, y in (("<I", "1 of"), (">I", "big"))
    ]
    cases += [(data[:8] + b"\xff" * 8 + data[16:], "damaged")]
    cases += [(data[:kind] + struct.pack("<I", 999) + data[kind + 4 :], "type 999")]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(SpecdecError, match=message):
            specdec.load(path)
    part = FILES / "qwen3-00001-of-00002.gguf"
    for name, options, message in [
        (shutil.copy(part, tmp_path), {}, "00002-of-00002.gguf is missing"),
        (shutil.copy(part, tmp_path / "renamed"), {}, "not part 1 of 1"),
        (tmp_path / "absent.gguf", {}, "no file"),
        (tmp_path, {}, "name one of its files.*model.gguf"),
        (part, {"revision": "main"}, "no revisions"),
        (part, {"base": "other"}, "only to an adapter"),
    ]:
        with pytest.raises(SpecdecError, match=message):
            specdec.load(name, **options)
