"""Finds and reads the tensors of a safetensors checkpoint, single or sharded."""

import dataclasses
import json
import math
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

import jax.numpy as jnp
import numpy as np
import safetensors

from specdec.errors import SpecdecError
from specdec.io.files import damaged, read_json
from specdec.ops.grids import Grid, GridFormat, as_floats

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}

Select = Callable[[Collection[str]], dict[str, str]]
"""Given the names of all tensors, maps each one that is wanted to the name it is to have."""


def select_all(names: Collection[str]) -> dict[str, str]:
    return {name: name for name in names}


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    """numpy's name for one of `FLOAT_TYPES`, and otherwise the file's own."""
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        # Not a memory map, whose pages would count as a second copy of the model.
        size = math.prod(self.shape)
        try:
            values = np.fromfile(self.path, jnp.dtype(self.dtype), size, offset=self.offset)
        except OSError as error:
            raise damaged(self.path, error) from error
        if values.size != size:
            raise damaged(self.path, "it shrank while it was being read")
        return values.reshape(self.shape)

    def at(self, index: int) -> "StoredTensor":
        """One entry of the first axis."""
        size = math.prod(self.shape[1:]) * jnp.dtype(self.dtype).itemsize
        return StoredTensor(self.path, self.offset + index * size, self.dtype, self.shape[1:])

    def view(self) -> np.ndarray:
        """The tensor as a memory map, for reading a part of it."""
        try:
            return np.memmap(self.path, jnp.dtype(self.dtype), "r", self.offset, self.shape)
        except (OSError, ValueError) as error:
            raise damaged(self.path, error) from error


@dataclasses.dataclass(frozen=True)
class ComputedTensor(StoredTensor):
    """A matrix that is made when it is read, so that only a few are ever in memory twice."""

    compute: Callable[[], np.ndarray]

    def read(self) -> np.ndarray:
        return self.compute().astype(self.dtype, copy=False)

    def view(self) -> np.ndarray:
        return self.read()


@dataclasses.dataclass(frozen=True)
class QuantizedTensor(StoredTensor):
    """A matrix that another tool quantized. To what asks for floats, it is one of float32."""

    scheme: str
    """Its makers' name for it."""
    nbytes: int
    format: GridFormat | None
    """The grid that `decode` gives. Where none holds the weights, it gives floats."""
    decode: Callable[[], Grid | np.ndarray]
    is_widened: bool
    """Whether its weights need more bits here than in the file."""

    def read(self) -> np.ndarray:
        return as_floats(self.decode())

    def view(self) -> np.ndarray:
        return self.read()


class PickleOnlyError(SpecdecError):
    """A checkpoint has no safetensors. The remedy differs between models and heads."""


def weight_files(
    folder: Path, present: Collection[str], name: str, select: Select = select_all
) -> list[str]:
    """The files that hold the selected weights, of those `present` in the model `name`."""
    if SINGLE in present:
        return [SINGLE]
    if INDEX in present:
        return _shards(folder / INDEX, select)
    if ADAPTER in present and ADAPTER_CONFIG in present:
        return [ADAPTER]
    refuse_gguf(present, name)
    if any(file.endswith((".bin", ".pt", ".pth", ".ckpt", ".pkl")) for file in present):
        raise PickleOnlyError(
            f"{name} has its weights only as pickle files, which can run code and are never "
            "opened. Use a revision with safetensors, or, if you trust the files, load them with "
            "transformers or peft and call `save_pretrained`."
        )
    if ADAPTER_CONFIG in present:
        raise SpecdecError(f"The adapter {name} has no {ADAPTER}. Download or save it again.")
    raise SpecdecError(
        f"{name} has neither {SINGLE} nor {INDEX}. Use a checkpoint that transformers' "
        "`save_pretrained` wrote; ONNX files are not supported."
    )


def is_adapter(present: Collection[str]) -> bool:
    """Whether the files are those of a peft adapter. A whole model beside one comes first."""
    return ADAPTER_CONFIG in present and SINGLE not in present and INDEX not in present


def refuse_gguf(present: Collection[str], name: str) -> None:
    """Raises if the only weights among the files are in GGUF, of which the user must pick one."""
    files = sorted(file for file in present if file.lower().endswith(".gguf"))
    if files and not {SINGLE, INDEX, ADAPTER}.intersection(present):
        raise SpecdecError(
            f"{name} is in GGUF, so name one of its files: as {name.rstrip('/')}/FILE, or on the "
            f"hub by its type, as in owner/model:Q4_K_M. They are: {', '.join(files):.2000}."
        )


def list_tensors(folder: Path, select: Select = select_all) -> dict[str, StoredTensor]:
    """The selected tensors of the folder's checkpoint. Reads only the headers."""
    tensors: dict[str, StoredTensor] = {}
    for file in weight_files(folder, files_in(folder), str(folder), select):
        for name, tensor in read_header(folder / file).items():
            if name in tensors:
                raise damaged(tensor.path, f"{name!r} is also in {tensors[name].path.name}")
            tensors[name] = tensor
    selected: dict[str, StoredTensor] = {}
    for name, new_name in select(tensors).items():
        if selected.setdefault(new_name, tensors[name]) is not tensors[name]:
            raise damaged(tensors[name].path, f"{name!r} is also stored under another prefix")
    return selected


def files_in(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise SpecdecError(f"Cannot list {folder}: {error}. Check its permissions.") from error


def _shards(index: Path, select: Select) -> list[str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise damaged(index, "it has no weight_map")
    for file in places.values():
        is_shard = isinstance(file, str) and file.endswith(".safetensors")
        if not is_shard or PurePosixPath(file).name != file or "\\" in file:
            raise damaged(index, f"{file!r:.80} is not a safetensors file in the same folder")
    return sorted({places[name] for name in select(places)})


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors of one file."""
    if not path.is_file():
        raise SpecdecError(f"The shard {path} is missing. Download or copy the model again.")
    try:
        # The library checks the header against the file's size, but does not reveal offsets.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except safetensors.SafetensorError as error:
        reason = f"it is truncated, damaged or only a Git LFS pointer ({error})"
        raise damaged(path, reason) from error
    except OSError as error:
        raise damaged(path, error) from error
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            path,
            start + entry["data_offsets"][0],
            FLOAT_TYPES.get(entry["dtype"], entry["dtype"]),
            tuple(entry["shape"]),
        )
        for name, entry in header.items()
    }
