"""Reads the safetensors checkpoints of AWQ, GPTQ, FP8 and compressed-tensors.

Each stores a matrix as several tensors. Here they become one, under the name of the plain matrix.

The makers' scales for activations and for the KV cache are ignored. A matrix whose inputs were
reordered (`desc_act`, `actorder="group"`) has no groups of neighbours, so it is widened to floats,
with a warning. So is one that is stored with its inputs first, or that a mesh would cut in a group.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from specdec.checkpoints.blueprint import Tensors, quantized_elsewhere
from specdec.checkpoints.tensors import FLOAT_TYPES, QuantizedTensor, StoredTensor
from specdec.errors import SpecdecError
from specdec.ops.grids import BLOCK, FP8, Grid, GridFormat

_TYPES = {"I8": "int8", "I32": "int32", "I64": "int64", "F8_E4M3": "int8"}
_FLOATS = tuple(FLOAT_TYPES.values())
_PARTS = r"qweight|qzeros|scales|g_idx|weight(_(packed|scale|scale_inv|shape|zero_point|g_idx))?"
# The makers' kernels may round activations and the KV cache with these.
_ACTIVATIONS = re.compile(r".*\.((input|output|[qkv]|kv|prob)_(scale|zero_point)|input_scale_ub)")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of eight outputs lies in their word.
_LAYOUTS = ("dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclasses.dataclass(frozen=True)
class Scheme:
    """What a `quantization_config` says that the tensors' shapes do not."""

    name: str
    bits: tuple[int, ...] = ()
    groups: tuple[int, ...] = ()
    """The sizes of groups of inputs that occur."""
    block_rows: int = 1
    """The outputs that share a scale, where scales are for blocks."""
    zero_bias: int = 0
    """What to add to a stored zero point."""


def read_scheme(config: Any) -> Scheme | None:
    """Refuses a `quantization_config` that asks for what is not implemented."""
    if not config:
        return None
    method = config.get("quant_method") if isinstance(config, dict) else config
    if method == "mxfp4":  # The family that has it reads it.
        return None
    if not isinstance(config, dict) or not isinstance(method, str) or method not in _SCHEMES:
        raise quantized_elsewhere(f"its quant_method is {method!r:.40}")
    try:
        return _SCHEMES[method](config)
    except SpecdecError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise SpecdecError(f"Its quantization_config is malformed ({error!r:.100}).") from error


def join_parts(scheme: Scheme | None, tensors: Tensors) -> Tensors:
    """`tensors`, with one `QuantizedTensor` in place of the parts of each quantized matrix."""
    if scheme is None:
        return tensors
    modules: dict[str, dict[str, StoredTensor]] = {}
    joined = {name: x for name, x in tensors.items() if not _ACTIVATIONS.fullmatch(name)}
    for name, tensor in joined.items():
        if found := re.fullmatch(rf"(.+)\.({_PARTS})", name):
            modules.setdefault(found[1], {})[found[2]] = tensor
    for module, parts in modules.items():
        if parts.keys() != {"weight"}:
            for part in parts:
                del joined[f"{module}.{part}"]
            joined[f"{module}.weight"] = _matrix(scheme, _Parts(module, parts))
    return joined


def without_idle_biases(tensors: Tensors, wanted: Collection[str]) -> Tensors:
    """AutoGPTQ saves a bias of zeros beside each matrix that has none."""

    def is_idle(name: str) -> bool:
        matrix = tensors.get(name.removesuffix("bias") + "weight")
        is_extra = isinstance(matrix, QuantizedTensor) and name not in wanted
        return is_extra and tensors[name].dtype in _FLOATS and not tensors[name].read().any()

    return {name: tensor for name, tensor in tensors.items() if not is_idle(name)}


def _require(config: Mapping[str, Any], scheme: str, key: str, *allowed: Any) -> Any:
    """The value of `key`, which by default is the first that is allowed."""
    value = config.get(key) or allowed[0]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise quantized_elsewhere(f"it is {scheme} with the {key} {value!r:.80}")
    return allowed[allowed.index(value)]


def _awq(config: dict[str, Any]) -> Scheme:
    for key in ("version", "format"):
        _require(config, "AWQ", key, "gemm")
    _require(config, "AWQ", "backend", "autoawq", "auto")
    return Scheme(
        "AWQ", (_require(config, "AWQ", "bits", 4),), (int(config.get("group_size", 128)),)
    )


def _gptq(config: dict[str, Any]) -> Scheme:
    forms = [
        _require(config, "GPTQ", x, "gptq", "gptq_v2") for x in ("checkpoint_format", "format")
    ]
    for key in ("is_marlin_format", "rotation", "adapter"):
        _require(config, "GPTQ", key, None)
    bits, group = _require(config, "GPTQ", "bits", 4, 2, 3, 8), int(config.get("group_size", 128))
    return Scheme("GPTQ", (bits,), (group,), zero_bias="gptq_v2" not in forms)


def _fp8(config: dict[str, Any]) -> Scheme:
    _require(config, "FP8", "fmt", "e4m3")
    rows, group = map(int, config.get("weight_block_size") or (1, -1))
    return Scheme("FP8", groups=(group,), block_rows=rows)


def _compressed(config: dict[str, Any]) -> Scheme:
    name, bits, groups, rows = "compressed-tensors", set(), set(), 1
    _require(config, name, "format", *_LAYOUTS, "mixed-precision")
    _require(config, name, "transform_config", None)
    _require(config.get("sparsity_config") or {}, f"sparse {name}", "format", "dense")
    for each in (config.get("config_groups") or {}).values():
        _require(each, name, "format", *_LAYOUTS)
        if weights := each.get("weights"):
            _require(weights, name, "strategy", "tensor", "channel", "group", "block")
            is_float = _require(weights, name, "type", "int", "float") == "float"
            bits.add(_require(weights, name, "num_bits", 8, *(() if is_float else range(2, 8))))
            if block := weights.get("block_structure"):
                rows, size = map(int, block.split("x") if isinstance(block, str) else block)
                groups.add(size)
            groups.add(int(weights.get("group_size") or -1))
    return Scheme(name, tuple(sorted(bits)), tuple(sorted(groups)), rows)


_SCHEMES: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed,
}


@dataclasses.dataclass(frozen=True)
class _Parts:
    """The tensors of one matrix."""

    module: str
    tensors: dict[str, StoredTensor]

    def get(self, part: str, *types: str, shape: tuple[int | None, ...] | None = None) -> Any:
        """The tensor, once it is known to have one of these types and this shape."""
        self.check(part in self.tensors)
        tensor = self.tensors[part]
        if tensor.dtype not in types:
            raise quantized_elsewhere(f"'{self.module:.100}.{part}' has type {tensor.dtype}")
        if shape is not None:
            self.check(len(shape) == len(tensor.shape) and 0 not in tensor.shape)
            self.check(all(n in (None, m) for n, m in zip(shape, tensor.shape, strict=True)))
        return dataclasses.replace(tensor, dtype=_TYPES.get(tensor.dtype, tensor.dtype))

    def check(self, holds: object) -> None:
        if not holds:
            shapes = ", ".join(f"{part} {list(x.shape)}" for part, x in self.tensors.items())
            raise SpecdecError(
                f"The tensors of {self.module!r:.100} do not fit each other or the "
                f"quantization_config: {shapes}. Download the model again."
            )


@dataclasses.dataclass(frozen=True)
class _Levels:
    """A matrix of `scale * (level - zero)`. What the functions read has the outputs first."""

    shape: tuple[int, int]
    bits: int | None
    """None for FP8. Levels and zero points are signed."""
    levels: Callable[[], np.ndarray]
    scales: StoredTensor
    zeros: Callable[[], np.ndarray] | None = None
    owners: StoredTensor | None = None
    """Each input's group."""
    is_flipped: bool = False
    """`scales` has the outputs last."""


def _matrix(scheme: Scheme, parts: _Parts) -> QuantizedTensor:
    read = {"AWQ": _awq_levels, "GPTQ": _gptq_levels}.get(scheme.name, _plain_levels)
    stored = (_packed_levels if "weight_packed" in parts.tensors else read)(scheme, parts)
    outputs, inputs = stored.shape
    rows, groups = (*stored.scales.shape[:: -1 if stored.is_flipped else 1], 1, 1)[:2]
    parts.check(0 < rows * groups == math.prod(stored.scales.shape))
    height = {-(-outputs // max(scheme.block_rows, 1)): scheme.block_rows, 1: outputs, outputs: 1}
    sizes = (*scheme.groups, inputs // groups)
    size = next((n for n in sizes if n > 0 and -(-inputs // n) == groups), 0)
    parts.check(size and rows in height)
    owners = in_order = np.arange(inputs) // size
    # Before it is calibrated, compressed-tensors fills the list with -1.
    if stored.owners is not None and ((listed := stored.owners.read()) != -1).any():
        owners = listed
        parts.check(owners.min() >= 0 and owners.max() < groups)
    span = BLOCK if groups == 1 else math.gcd(size, BLOCK)
    format = _format(stored, span) if np.array_equal(owners, in_order) else None

    def decode() -> Grid | np.ndarray:
        scales = stored.scales.read().astype(np.float32)
        scales = scales.T if stored.is_flipped else scales.reshape(rows, groups)
        columns = owners[:: format.span] if format else owners
        scales = np.repeat(scales, height[rows], axis=0)[:outputs, columns]
        levels, zeros = stored.levels(), None
        if stored.zeros is not None:
            zeros = np.broadcast_to(stored.zeros(), (outputs, groups))[:, columns]
        if stored.bits is None and ((levels & 0x7F) == 0x7F).any():
            raise SpecdecError(f"The weights of {parts.module!r:.100} are not all numbers.")
        if format:
            return Grid(format, levels, scales, None if zeros is None else -scales, None, zeros)
        levels = (levels if stored.bits else levels.view(jnp.float8_e4m3fn)).astype(np.float32)
        return (levels if zeros is None else levels - zeros) * scales

    label = scheme.name + " with reordered inputs" * (not np.array_equal(owners, in_order))
    nbytes = outputs * inputs * (stored.bits or 8) // 8 + 2 * rows * groups
    place = stored.scales.path, stored.scales.offset, "float32", stored.shape
    return QuantizedTensor(*place, label, nbytes, format, decode, is_widened=format is None)


def _format(stored: _Levels, span: int) -> GridFormat | None:
    if stored.bits is None:
        return FP8 if span >= FP8.span else None
    half, is_affine = 2 ** (stored.bits - 1), stored.zeros is not None
    is_wide = stored.scales.dtype != "float16"
    format = GridFormat(-half, half - 1, span, span, is_affine, False, is_affine, is_wide)
    return format if span >= 16 else None


def _awq_levels(scheme: Scheme, parts: _Parts) -> _Levels:
    words = parts.get("qweight", "I32", shape=(None, None))
    inputs, outputs = words.shape[0], 8 * words.shape[1]
    scales = parts.get("scales", *_FLOATS, shape=(None, outputs))
    zeros = parts.get("qzeros", "I32", shape=(scales.shape[0], outputs // 8))

    def unpacked(tensor: StoredTensor) -> np.ndarray:
        # Words are transposed, as they are fewer than the levels.
        packed = np.ascontiguousarray(tensor.read().T)
        places = [(packed >> 4 * place & 15).astype(np.int8) - 8 for place in _AWQ_ORDER]
        return np.stack(places, axis=1).reshape(outputs, -1)

    shape = outputs, inputs
    return _Levels(shape, 4, lambda: unpacked(words), scales, lambda: unpacked(zeros), None, True)


def _gptq_levels(scheme: Scheme, parts: _Parts) -> _Levels:
    words = parts.get("qweight", "I32", shape=(None, None))
    owners = parts.get("g_idx", "I32", "I64", shape=(None,)) if "g_idx" in parts.tensors else None
    lines, outputs = words.shape
    inputs = owners.shape[0] if owners else lines * 32 // scheme.bits[0]
    bits = lines * 32 // inputs  # Some checkpoints give their layers different widths.
    parts.check(bits in (2, 3, 4, 8) and inputs * bits == lines * 32)
    scales = parts.get("scales", *_FLOATS, shape=(None, outputs))
    zeros = parts.get("qzeros", "I32", shape=(scales.shape[0], -(-outputs * bits // 32)))

    def levels() -> np.ndarray:
        return _unpack(words.read().T, bits, inputs)

    def points() -> np.ndarray:
        return _unpack(zeros.read(), bits, outputs, scheme.zero_bias).T

    return _Levels((outputs, inputs), bits, levels, scales, points, owners, True)


def _packed_levels(scheme: Scheme, parts: _Parts) -> _Levels:
    outputs, inputs = parts.get("weight_shape", "I32", "I64", shape=(2,)).read().tolist()
    words = parts.get("weight_packed", "I32", shape=(outputs, None))
    bits = next((n for n in scheme.bits if -(-inputs * n // 32) == words.shape[1]), 0)
    parts.check(bits)
    return _with_scales(parts, (outputs, inputs), bits, lambda: _unpack(words.read(), bits, inputs))


def _plain_levels(scheme: Scheme, parts: _Parts) -> _Levels:
    weight = parts.get("weight", "I8", "F8_E4M3", shape=(None, None))
    bits = 8 if parts.tensors["weight"].dtype == "I8" else None
    return _with_scales(parts, weight.shape, bits, weight.read)


def _with_scales(
    parts: _Parts, shape: tuple[int, int], bits: int | None, levels: Callable[[], np.ndarray]
) -> _Levels:
    # Despite its name, `weight_scale_inv` multiplies too.
    name = "weight_scale_inv" if "weight_scale_inv" in parts.tensors else "weight_scale"
    stored = _Levels(shape, bits, levels, parts.get(name, *_FLOATS))
    if "weight_g_idx" in parts.tensors:
        owners = parts.get("weight_g_idx", "I32", "I64", shape=shape[1:])
        stored = dataclasses.replace(stored, owners=owners)
    if "weight_zero_point" not in parts.tensors:
        return stored
    if bits is None:
        parts.check(not parts.get("weight_zero_point", "F8_E4M3", "I8").read().any())
        return stored
    if parts.tensors["weight_zero_point"].dtype == "I8":
        plain = parts.get("weight_zero_point", "I8", shape=stored.scales.shape)
        return dataclasses.replace(stored, zeros=plain.read)
    packed = -(-shape[0] * bits // 32), *stored.scales.shape[1:]
    words = parts.get("weight_zero_point", "I32", shape=packed)
    return dataclasses.replace(stored, zeros=lambda: _unpack(words.read().T, bits, shape[0]).T)


def _unpack(words: np.ndarray, bits: int, count: int, bias: int = 0) -> np.ndarray:
    """The first `count` unsigned numbers in each row's stream of bits, plus `bias`, made signed."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        numbers = np.stack([data >> shift for shift in range(0, 8, bits)], axis=-1)
    else:
        digits = np.unpackbits(data, axis=1, count=count * bits, bitorder="little")
        numbers = np.packbits(digits.reshape(len(data), count, bits), axis=2, bitorder="little")
    numbers = numbers.reshape(len(data), -1)[:, :count] + np.uint8(bias) & 2**bits - 1
    return (numbers - np.uint8(2 ** (bits - 1))).view(np.int8)
