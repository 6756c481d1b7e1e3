"""Calls a pure Python function of int32 arrays from inside a program.

JAX cannot keep a program on disk that has one of its callbacks. So on the CPU the call is an FFI
call, which a program holds only by name, to a handler that ctypes has made of `_handle`.
"""

import ctypes
import functools
import zlib
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import jax
import numpy as np

from specdec.ops.native import runtime_ffi_version
from specdec.ops.platforms import platform

_TARGET, _METADATA, _INTERNAL = "specdec_host", 1, 13
_functions: dict[int, Callable[..., None]] = {}


def function(fill: Callable[..., None]) -> Callable[..., jax.Array]:
    """Turns `fill(result, *operands)` into `call(size, *operands)`, for a result of that length.

    All are vectors. Under `vmap`, `fill` runs for one row after another.
    """
    number = zlib.crc32(f"{fill.__module__}.{fill.__name__}".encode()) >> 1
    _functions[number] = fill

    def call(size: int, *operands: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct((size,), np.int32)
        if platform() == jax.default_backend() == "cpu":
            handler = jax.ffi.ffi_call(_TARGET, result, vmap_method="broadcast_all")
            return handler(np.int32(number), *operands)
        callback = functools.partial(_returning, fill, size)
        return jax.pure_callback(callback, result, *operands, vmap_method="broadcast_all")

    return call


def _returning(fill: Callable[..., None], size: int, *operands: Any) -> np.ndarray:
    result = np.empty((*operands[0].shape[:-1], size), np.int32)
    _by_row(fill, result, *map(np.asarray, operands))
    return result


def _by_row(fill: Callable[..., None], *arrays: np.ndarray) -> None:
    for row in zip(*(x.reshape(-1, x.shape[-1]) for x in arrays), strict=True):
        fill(*row)


def _struct(**fields: Any) -> Any:
    """The leading fields of a struct of xla/ffi/api/c_api.h, which only ever grow at the end."""
    members = [("struct_size", c_size_t), *fields.items()]
    return type("Struct", (ctypes.Structure,), {"_fields_": members})


_Version = _struct(extension=c_void_p, major=c_int, minor=c_int)
_Metadata = _struct(version=_Version, traits=ctypes.c_uint32)
_Extension = _struct(type=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Error = _struct(extension=c_void_p, message=c_char_p, code=c_int)
_CreateError = ctypes.CFUNCTYPE(c_void_p, POINTER(_Error))
_Api = _struct(extension=c_void_p, version=_Version, internal=c_void_p, create_error=_CreateError)
_Buffer = _struct(
    extension=c_void_p, dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64)
)
_Buffers = _struct(extension=c_void_p, size=c_int64, types=c_void_p, at=POINTER(POINTER(_Buffer)))
_Frame = _struct(
    extension=POINTER(_Extension),
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
)


def _view(buffer: Any) -> np.ndarray:
    return np.ndarray(buffer.dims[: buffer.rank], np.int32, _Memory.from_address(buffer.data))


_Memory: Any = c_int32 * 2**40
"""Any buffer's. ctypes would keep a type for each length."""


@ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
def _handle(pointer: Any) -> int | None:
    frame = pointer[0]
    if frame.extension and frame.extension[0].type == _METADATA:
        metadata = frame.extension[0].metadata[0]
        metadata.version = _Version(ctypes.sizeof(_Version), None, *runtime_ffi_version())
        metadata.traits = 0
        return None
    try:
        number, *operands = (_view(x[0]) for x in frame.operands.at[: frame.operands.size])
        _by_row(_functions[number.item(0)], _view(frame.results.at[0][0]), *operands)
    except BaseException as error:  # ctypes would print it, and let the program go on.
        message = ascii(error).encode()
        return frame.api[0].create_error(_Error(ctypes.sizeof(_Error), None, message, _INTERNAL))
    return None


jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handle), platform="cpu")
