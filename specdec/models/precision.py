"""How a model's numbers are stored, and which form of the operations runs it."""

import dataclasses
import math
import warnings
from collections.abc import Iterable
from typing import Any, cast

import jax
import numpy as np

from specdec import ops
from specdec.errors import SpecdecError
from specdec.models.devices import device_facts
from specdec.models.parameters import Matrices, Parameter, SourceType, Values
from specdec.ops.cache import NATIVE_CACHES
from specdec.ops.platforms import kernel_backend, platform, tuning

DTYPES = tuple(name for name, each in ops.FORMATS.items() if not each.is_quantized)
QUANTIZATIONS = tuple(
    name for name, each in ops.FORMATS.items() if each.is_quantized and each.is_offered
)


@dataclasses.dataclass(frozen=True)
class Precision:
    native: bool
    dtype: str | None
    """None keeps each weight as precise as it came, which only the native kernels can do."""
    quantize: str | None

    @classmethod
    def choose(cls, dtype: Any, quantize: str | None, native: bool | None) -> "Precision":
        """Checks the user's settings, and fills in the defaults of this device."""
        dtype = None if dtype is None else _dtype_name(dtype)
        if quantize is not None and not (isinstance(quantize, str) and quantize in QUANTIZATIONS):
            raise SpecdecError(
                f"quantize must be None, {choices(QUANTIZATIONS)}, not {quantize!r:.60}."
            )
        if native is not None and not isinstance(native, bool):
            raise SpecdecError(f"native must be None, True or False, not {native!r:.60}.")
        if dtype == "float16":
            if native:
                raise SpecdecError("The native kernels have no float16 weights. Use 'bfloat16'.")
            native = False
        on_cpu = jax.default_backend() == "cpu"
        if native is not False:
            usable = on_cpu and ops.native_available()
            if native and not usable:
                raise SpecdecError(
                    "The native kernels run only on the CPU, and only if specdec was installed "
                    "with a C++ compiler. Leave `native` out to run on XLA."
                )
            native = usable
        if dtype is None and not native:
            dtype = (
                "float32" if on_cpu else "bfloat16" if device_facts().has_bfloat16 else "float16"
            )
        return cls(native, dtype, quantize)

    def warn_if_slow(self, is_split: bool) -> None:
        """Says so if these quantized weights cannot be faster than plain ones on this device."""
        if self.quantize is None or platform() == "cpu":
            return
        if ops.FORMATS[self.quantize].bits >= ops.FORMATS[self.dtype or "float32"].bits:
            why = f"is for CPUs. Here it is larger than {self.dtype}, and no more exact."
        elif platform() == "gpu" and (is_split or not _has_kernel()):
            why = (
                "saves memory here, but slows down passes of several tokens, as in prefill, "
                "batches and verification. Its kernel needs an NVIDIA GPU "
                "from Ampere on, and layers that are not split."
            )
        else:
            return
        warnings.warn(f"quantize={self.quantize!r} {why}", stacklevel=2)

    @property
    def activations(self) -> str:
        """The type of hidden states. In many models they would overflow float16."""
        return "bfloat16" if self.dtype == "bfloat16" and not self.native else "float32"

    def cache_type(self, wanted: Any, sources: Iterable[SourceType] = ()) -> str | None:
        """`Transformer.kv_cache`, from the user's setting and the types of the parameters."""
        if wanted is None:
            # Beside the error of such weights, that of rounding keys and values does not show.
            is_coarse = self.quantize is not None and ops.FORMATS[self.quantize].bits < 16
            is_coarse |= any(isinstance(x, ops.GridFormat) and self.keeps(x) for x in sources)
            return "float16" if (self.native and is_coarse) or self.dtype == "float16" else None
        if not (isinstance(wanted, str) and wanted in NATIVE_CACHES):
            raise SpecdecError(
                f"kv_cache must be None, {choices(NATIVE_CACHES)}, not {wanted!r:.60}."
            )
        if not self.native and wanted != self.dtype:
            raise SpecdecError(
                f"kv_cache={wanted!r} needs the CPU kernels. On XLA, keys and values have the "
                f"model's dtype, here {self.dtype}."
            )
        return None if wanted == self.activations else wanted

    @property
    def smaller(self) -> tuple[str, ...]:
        """The values of `quantize` that are sure to save memory."""
        bits = ops.FORMATS[self.quantize or "bfloat16"].bits
        return tuple(name for name in QUANTIZATIONS if ops.FORMATS[name].bits < bits)

    def nbytes(self, parameter: Parameter, source_dtype: SourceType) -> int:
        """The memory that `store` will keep."""
        if parameter.kind == "plain":
            return 4 * parameter.size
        *count, outputs, inputs = parameter.shape
        weight_format = self._format(parameter, source_dtype)
        return math.prod(count) * ops.weight_bytes(outputs, inputs, weight_format)

    def store(self, parameter: Parameter, values: Values) -> Any:
        """Puts `values` on the device, in the form that the operations read."""
        return jax.device_put(self.convert(parameter, values))

    def convert(self, parameter: Parameter, values: Values) -> Any:
        """`values`, or a shard of them, in that form but still on the host."""
        if isinstance(values, Matrices):
            weight_format = self._format(parameter, values.source_dtype)
            return ops.make_stack(values.count, values.matrix, weight_format, native=self.native)
        if isinstance(values, ops.Grid):
            if not self._is_table(parameter, values.format):
                weight_format = self._format(parameter, values.format)
                return ops.make_weight(values, weight_format, native=self.native)
            return ops.Table(cast(Any, values.dequantize().astype(self.dtype, order="C")))
        if parameter.kind == "stack":
            matrices = Matrices(len(values), values.__getitem__, values.dtype.name)
            return self.convert(parameter, matrices)
        if parameter.kind == "plain":
            return values.astype(np.float32)
        if self._is_table(parameter, values.dtype.name):
            return ops.Table(cast(Any, values.astype(self.dtype, order="C")))
        weight_format = self._format(parameter, values.dtype.name)
        return ops.make_weight(values, weight_format, native=self.native)

    def abstract(self, parameter: Parameter, source_dtype: SourceType) -> Any:
        """The shapes of what `convert` returns."""
        if parameter.kind == "plain":
            return jax.ShapeDtypeStruct(parameter.shape, np.float32)
        if self._is_table(parameter, source_dtype):
            return ops.Table(cast(Any, jax.ShapeDtypeStruct(parameter.shape, self.dtype)))
        *count, outputs, inputs = parameter.shape
        weight_format = self._format(parameter, source_dtype)
        weight = ops.abstract_weight(outputs, inputs, weight_format, native=self.native)
        return jax.tree.map(lambda leaf: leaf.update(shape=(*count, *leaf.shape)), weight)

    def keeps(self, source_dtype: SourceType) -> bool:
        """Whether weights were published quantized, and stay so."""
        if not (isinstance(source_dtype, ops.GridFormat) or source_dtype == "mxfp4"):
            return False
        # Any format with as many bits would be no smaller, and less exact. Training needs float32.
        if self.quantize is None:
            return self.dtype != "float32"
        # int4 gives some matrices 6 bits itself.
        return ops.traits(source_dtype).bits <= max(ops.FORMATS[self.quantize].bits, 6)

    def _is_table(self, parameter: Parameter, source_dtype: SourceType) -> bool:
        """Such a table is not quantized: without the kernel, it would be widened at every step."""
        if (self.quantize or self.keeps(source_dtype)) and _has_kernel():
            return False
        return parameter.kind == "table" and not self.native and self.dtype != "float32"

    def _format(self, parameter: Parameter, source_dtype: SourceType) -> ops.Format:
        if self._is_table(parameter, source_dtype):
            return cast(str, self.dtype)
        if self.keeps(source_dtype):
            return source_dtype
        if self.quantize is None or parameter.kind == "gate":
            return self.dtype or ("bfloat16" if source_dtype == "bfloat16" else "float32")
        own = ops.FORMATS[self.quantize]
        if parameter.kind == "table":
            return own.tables[self.native] if own.tables else self.quantize
        return (self.native and _is_sensitive(parameter) and own.sensitive) or self.quantize


def _has_kernel() -> bool:
    return tuning().product_kernel and kernel_backend() is not None


def _is_sensitive(parameter: Parameter) -> bool:
    """Whether it makes the attention's queries, keys and values, or an MLP's output."""
    outputs, inputs = (axis and axis.name for axis in (None, None, *parameter.axes)[-2:])
    return outputs == "heads" or inputs == "mlp"


def choices(formats: tuple[str, ...]) -> str:
    return " or ".join(map(repr, formats))


def _dtype_name(dtype: Any) -> str:
    try:
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    except (TypeError, ValueError):
        name = None
    if name not in DTYPES:
        raise SpecdecError(
            f"dtype must be None, {choices(DTYPES)}, not {dtype!r:.60}. "
            f"For integer weights, pass quantize={choices(QUANTIZATIONS)}."
        )
    return name
