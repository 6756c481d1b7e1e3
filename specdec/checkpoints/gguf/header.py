"""Reads the metadata of a GGUF file, and where its tensors lie.

`gguf.GGUFReader` makes two arrays of every token and merge, which takes longer than a whole launch.
"""

import dataclasses
import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from specdec.errors import SpecdecError
from specdec.io.files import damaged

MAGIC = b"GGUF"
_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # By `GGUFValueType`.
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    """One tensor. Its shape has the inputs last."""

    path: Path
    offset: int
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * size


@dataclasses.dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: dict[str, Entry]


def read_headers(paths: list[Path]) -> Header:
    """The header of one file, or of all the parts of a split one."""
    headers = [_read(path) for path in paths]
    entries: dict[str, Entry] = {}
    for number, (path, header) in enumerate(zip(paths, headers, strict=True)):
        own, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (own, count) != (number, len(paths)):
            raise SpecdecError(
                f"{path} is not part {number + 1} of {len(paths)}, but part {own!r:.9} (from 0) of "
                f"{count!r:.9}. Keep the names of a split model's files, such as "
                "NAME-00001-of-00002.gguf."
            )
        if twice := entries.keys() & header.entries.keys():
            raise damaged(path, f"{min(twice)!r} is also in another part")
        entries |= header.entries
    return Header(headers[0].metadata, entries)


def _read(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != MAGIC:
                raise damaged(path, "it is not GGUF, but perhaps empty or only a Git LFS pointer")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except SpecdecError:
        raise
    except OSError as error:
        raise damaged(path, error) from error
    except (struct.error, OverflowError, KeyError, RecursionError) as error:
        raise damaged(path, "its GGUF header is truncated or damaged") from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, len(MAGIC)

    def header(self) -> Header:
        if (version := self._numbers("I")[0]) not in (2, 3):
            what = f"version {version}" if version & 0xFFFF else "a big-endian form"
            raise SpecdecError(
                f"{self._path} is in {what} of GGUF. specdec reads versions 2 and 3, little-endian."
            )
        tensors, fields = self._count(), self._count()
        metadata = {self._strings(1)[0]: self._values(1)[0] for _ in range(fields)}
        listed = [self._entry() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or len(dict(listed)) < len(listed):
            raise damaged(self._path, "it has a bad alignment, or lists a tensor twice")
        start = self._at + -self._at % alignment
        entries = {name: entry._replace(offset=start + entry.offset) for name, entry in listed}
        end = max((entry.offset + entry.nbytes for entry in entries.values()), default=0)
        if end > len(self._data):
            raise damaged(self._path, f"it is truncated, with {len(self._data):,} of {end:,} bytes")
        return Header(metadata, entries)

    def _entry(self) -> tuple[str, Entry]:
        (name,) = self._strings(1)
        shape = self._numbers("Q", self._numbers("I")[0])[::-1]
        (code,), (offset,) = self._numbers("I"), self._numbers("Q")
        if code not in gguf.GGML_QUANT_SIZES:
            raise SpecdecError(
                f"The tensor {name!r:.100} of {self._path} has type {code}, which the gguf package "
                "does not know. Upgrade that, or use another quantization, such as Q4_K_M."
            )
        kind = gguf.GGMLQuantizationType(code)
        if not 1 <= len(shape) <= 4 or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise damaged(self._path, f"{name!r:.100} cannot be {kind.name} with shape {shape}")
        return name, Entry(self._path, offset, kind, shape)

    def _values(self, count: int | None) -> list[Any]:
        """A type, then a count unless it is given, and then the values."""
        (kind,) = self._numbers("I")
        count = self._count() if count is None else count
        if kind == _ARRAY:
            return [self._values(None) for _ in range(count)]
        return self._strings(count) if kind == _STRING else [*self._numbers(_NUMBERS[kind], count)]

    def _count(self) -> int:
        (count,) = self._numbers("Q")
        if count > len(self._data) - self._at:
            raise OverflowError
        return count

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{count}{code}", self._data, self._at)
        self._at += count * struct.calcsize(f"<{code}")
        return values

    def _strings(self, count: int) -> list[str]:
        data, at, size, strings = self._data, self._at, len(self._data), []
        for _ in range(count):
            start = at + 8
            at = start + _LENGTH.unpack_from(data, at)[0]
            if at > size:
                raise OverflowError
            strings.append(data[start:at].decode(errors="replace"))
        self._at = at
        return strings
