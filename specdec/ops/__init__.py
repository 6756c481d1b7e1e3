"""Linear, attention and experts, each as plain XLA and as a native CPU kernel.

See docs/kernels.md.
"""

from specdec.ops.attention import attention
from specdec.ops.cache import KV, Layout, Mask, keep_path
from specdec.ops.experts import ClampedSwiglu, ExpertWeights, experts
from specdec.ops.grids import Grid, GridFormat
from specdec.ops.linear import Activation, linear
from specdec.ops.native import instruction_set, native_available
from specdec.ops.norm import Norm, normalize, ordered_sum, rounded
from specdec.ops.packing import abstract_weight, make_stack, make_weight, weight_bytes
from specdec.ops.visibility import lineage_of
from specdec.ops.weights import FORMATS, Format, Packed, Quantized, Table, Weight, embed, traits

__all__ = [
    "FORMATS",
    "KV",
    "Activation",
    "ClampedSwiglu",
    "ExpertWeights",
    "Format",
    "Grid",
    "GridFormat",
    "Layout",
    "Mask",
    "Norm",
    "Packed",
    "Quantized",
    "Table",
    "Weight",
    "abstract_weight",
    "attention",
    "embed",
    "experts",
    "instruction_set",
    "keep_path",
    "lineage_of",
    "linear",
    "make_stack",
    "make_weight",
    "native_available",
    "normalize",
    "ordered_sum",
    "rounded",
    "traits",
    "weight_bytes",
]
