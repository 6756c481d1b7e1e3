"""AWQ, GPTQ, FP8 and compressed-tensors, as their makers' packages write and dequantize them."""

import json
import shutil

import numpy as np
import pytest

import specdec
from specdec import ops
from specdec.checkpoints.loading import _list_weights
from specdec.errors import SpecdecError
from tests.checkpoints import edit_json, edit_tensors
from tests.quantized.weights import assert_same_weights
from tests.quantized.write_safetensors import FILES, SCHEMES, digest

UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize("name", SCHEMES)
def test_the_weights_are_those_that_the_makers_dequantize(name, recwarn):
    expected, tensors = (
        json.loads((FILES / "expected.json").read_text()),
        _list_weights(FILES / name),
    )
    assert len(expected[name]) == 7
    assert {x: digest(tensors[x].read(), SCHEMES[name][0]) for x in expected[name]} == expected[
        name
    ]

    model = specdec.load(FILES / name)
    messages = [str(each.message) for each in recwarn if "widened" in str(each.message)]
    assert ["GPTQ with reordered inputs" in each for each in messages] == [True] * ("order" in name)
    assert_same_weights(model, specdec.load(FILES / name, dtype="float32", native=False))
    if ops.native_available() and not messages:
        bits = {"gptq-3": 3, "gptq-8": 8, "fp8": 8, "ct-w8": 8, "ct-fp8": 8}.get(name, 4)
        assert model.params["layers"][0]["qkv"]["weight"].format.bits == bits


def test_the_second_format_of_gptq_has_its_zero_points_as_they_are(tmp_path):
    folder = shutil.copytree(FILES / "gptq-4", tmp_path / "v2")
    config = SCHEMES["gptq-4"][1] | {"checkpoint_format": "gptq_v2"}
    edit_json(folder / "config.json", quantization_config=config)
    edit_tensors(folder, lambda t: t | {k: x + 0x11111111 for k, x in t.items() if "qzeros" in k})
    assert_same_weights(specdec.load(folder), specdec.load(FILES / "gptq-4"))


def _group(**weights):
    return {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ("awq", {"version": "GEMV"}, "AWQ with the version 'gemv'"),
        ("awq", {"group_size": "many"}, "malformed"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("fp8", {"fmt": "e5m2"}, "fmt 'e5m2'"),
        ("fp8", {"weight_block_size": [128, 128]}, "do not fit"),
        ("ct-w4", {"format": "nvfp4-pack-quantized"}, "format 'nvfp4-pack-quantized'"),
        ("ct-w4", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct-w4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("ct-w4", _group(type="float", num_bits=4), "num_bits 4"),
        ("ct-w4", _group(num_bits=8), "do not fit"),
    ],
)
def test_a_scheme_that_is_lacking_is_refused_by_name(tmp_path, name, changes, message):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    edit_json(folder / "config.json", quantization_config=SCHEMES[name][1] | changes)
    with pytest.raises(SpecdecError, match=message):
        specdec.load(folder)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("qzeros", lambda x: x[:, :3].copy(), "up_proj' do not fit"),
        ("g_idx", lambda x: x + 5, "up_proj' do not fit"),
        ("qweight", lambda x: x.astype(np.int64), "qweight' has type I64"),
        ("bias", lambda x: x + 1, "no place for .*up_proj.bias"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, part, change, message):
    folder = shutil.copytree(FILES / "gptq-4", tmp_path / "model")
    edit_tensors(folder, lambda t: t | {f"{UP}.{part}": change(t[f"{UP}.{part}"])})
    with pytest.raises(SpecdecError, match=message):
        specdec.load(folder)
