"""Linear, attention and experts, each as plain XLA and as a native CPU kernel.

docs/architecture.md says how the kernels are built and chosen. The native form of `linear` and
`experts` is chosen by a `Packed` weight, and that of `attention` and `keep_path` by `native=True`.
`count` is the number of live tokens in each row. The native kernels skip the others, so one
compiled program serves every draft length.

The native kernels have no gradients. XLA's attention has reverse-mode gradients only where it reads
the cache as one block: up to a capacity of 512, or of twice the number of tokens.

`jit` gathers the sharded operands of a native kernel, so call it inside `shard_map` or `pmap`. On
the CPU, XLA copies the cache around its own form of `keep_path` unless the path or the count
depends on attention's output, as the result of verification does.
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
