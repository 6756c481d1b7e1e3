"""Writes files/safetensors with the packages that make each scheme.

    pip install --no-deps autoawq auto-gptq compressed-tensors loguru
    python -m tests.quantized.write_safetensors

The first two cannot be imported whole beside this transformers, so only their layers are: these
pack the weights and dequantize them. expected.json has digests of what they dequantize.
"""

import hashlib
import importlib.util
import json
import shutil
import sys
import tempfile
import types
from pathlib import Path

import numpy as np

from tests.checkpoints import edit_json, reference_model, write_checkpoint

FILES = Path(__file__).parent / "files" / "safetensors"
_SIZES = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, vocab_size=32)
_SIZES |= dict(num_attention_heads=2, num_key_value_heads=1, head_dim=32, tie_word_embeddings=True)


def digest(values, dtype):
    """Of the weights in the type that the makers dequantize to, whatever the sign of a zero."""
    rounded = np.asarray(values, np.float32).astype(dtype).astype(np.float32) + 0.0
    return hashlib.sha256(rounded.tobytes()).hexdigest()[:16]


def spanning(weight, bits, owners):
    """Scales and zero points `[groups, outputs]` that span each group."""
    import torch

    groups = torch.stack([weight[:, owners == group] for group in owners.unique()])
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 2)).half()
    return scales, (-groups.amin(2) / scales).ceil().clamp(1, 2**bits - 1).half()


def awq(linear):
    import torch
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    scales, zeros = spanning(linear.weight, 4, torch.arange(linear.in_features) // 32)
    layer = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales, zeros=zeros)
    return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32).T


def gptq(linear, bits, group, reorders=False):
    import torch
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    inputs = linear.in_features
    owners = torch.randperm(inputs) if reorders else torch.arange(inputs)
    owners = (owners // (inputs if group == -1 else group)).int()
    scales, zeros = spanning(linear.weight, bits, owners)
    # As AutoGPTQ makes it, with a bias whether the model has one or not.
    layer = QuantLinear(bits, group, inputs, linear.out_features, True)
    layer.pack(linear, scales.T, zeros.T, owners)
    layer.autogptq_cuda_available = False
    return layer.state_dict(), layer(torch.eye(inputs).half()).T


def fp8(linear):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = types.SimpleNamespace(weight_block_size=(16, 64), scale_fmt="float")
    quantizer = types.SimpleNamespace(quantization_config=config)
    parts = Fp8Quantize(quantizer)._quantize_one("x.weight", linear.weight)
    parts = {name[2:]: tensor for name, tensor in parts.items()}
    return parts, Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)


def compressed(linear, format, **weights):
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    weight, rows = linear.weight, 1 if weights["strategy"] == "tensor" else linear.out_features
    groups = weight.reshape(rows, -1, weights.get("group_size") or weight.numel() // rows)
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
    if rows == 1:
        scales, zeros = scales[0], zeros[0]
    compressor = BaseCompressor.get_value_from_registry(format)
    parts = dict(weight=weight, weight_scale=scales, weight_zero_point=zeros)
    parts = compressor.compress(parts, scheme)
    values = compressor.decompress(parts, scheme)["weight"]
    return parts | {"input_scale": torch.ones(1)}, values


def _gptq(bits, group, reorders=False):
    config = dict(quant_method="gptq", bits=bits, group_size=group, desc_act=reorders, sym=False)
    return "float16", config, lambda linear: gptq(linear, bits, group, reorders)


def _compressed(format, dtype="bfloat16", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = dict(quant_method="compressed-tensors", format=format, config_groups=groups)
    return dtype, config, lambda linear: compressed(linear, format, **weights)


SCHEMES = {
    "awq": ("float16", dict(quant_method="awq", bits=4, group_size=32, version="GEMM"), awq),
    "gptq-4": _gptq(4, 64),
    "gptq-3": _gptq(3, 32),
    "gptq-8": _gptq(8, -1),
    "gptq-reordered": _gptq(4, 32, reorders=True),
    "fp8": ("float32", dict(quant_method="fp8", fmt="e4m3", weight_block_size=[16, 64]), fp8),
    "ct-w4": _compressed("pack-quantized", num_bits=4, strategy="group", group_size=64),
    "ct-w4-asymmetric": _compressed(
        "pack-quantized", "float16", num_bits=4, strategy="group", group_size=16, symmetric=False
    ),
    "ct-w8": _compressed("int-quantized", num_bits=8, strategy="channel"),
    "ct-fp8": _compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
}


def write(original, name):
    import torch
    from safetensors.torch import save_file

    dtype, config, quantize = SCHEMES[name]
    model, expected = reference_model(original).to(getattr(torch, dtype)).requires_grad_(False), {}
    tensors = {key: x for key, x in model.state_dict().items() if key != "lm_head.weight"}
    for module, linear in model.model.named_modules(prefix="model"):
        if isinstance(linear, torch.nn.Linear):
            parts, values = quantize(linear)
            del tensors[f"{module}.weight"]
            tensors |= {f"{module}.{part}": x.contiguous() for part, x in parts.items()}
            assert (values - linear.weight).std() < 0.3 * linear.weight.std()
            expected[f"{module}.weight"] = digest(values.float().numpy(), dtype)
    (FILES / name).mkdir(parents=True)
    save_file(tensors, FILES / name / "model.safetensors")
    edit_json(Path(shutil.copy(original / "config.json", FILES / name)), quantization_config=config)
    return expected


if __name__ == "__main__":
    for package in ("awq", "awq.modules.linear", "auto_gptq", "auto_gptq.nn_modules"):
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    shutil.rmtree(FILES, ignore_errors=True)
    with tempfile.TemporaryDirectory() as temporary:
        checkpoint = write_checkpoint(Path(temporary), **_SIZES)
        digests = {name: write(checkpoint, name) for name in SCHEMES}
    (FILES / "expected.json").write_text(json.dumps(digests, indent=1))
