"""Loads a checkpoint from the hub or a folder."""

import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import jax
from jax.sharding import Mesh

from specdec.checkpoints import saved
from specdec.checkpoints.adapters import Adapter
from specdec.checkpoints.blueprint import Blueprint, Recipe, Tensors, check_tensors, explained
from specdec.checkpoints.families import read_blueprint, scheme_of
from specdec.checkpoints.families.encoder_decoder import EncoderDecoderBlueprint
from specdec.checkpoints.families.multimodal import text_names
from specdec.checkpoints.gguf.files import find_gguf, is_gguf_name
from specdec.checkpoints.heads import refuse_head
from specdec.checkpoints.hub import CONFIG, find_checkpoint
from specdec.checkpoints.model_info import read_info
from specdec.checkpoints.quantized import join_parts, without_idle_biases
from specdec.checkpoints.tensors import (
    ADAPTER,
    ADAPTER_CONFIG,
    QuantizedTensor,
    files_in,
    is_adapter,
    list_tensors,
)
from specdec.contracts import ModelInfo
from specdec.errors import SpecdecError, check_switch, check_type
from specdec.io.files import read_json
from specdec.models import Transformer
from specdec.models.encoder import EncoderDecoder, unsupported
from specdec.models.placement import Placement
from specdec.models.precision import Precision
from specdec.ops.native import PANEL_VERSION
from specdec.storage import kept_weights, memory, store
from specdec.storage import offload as offloading

_READERS = 2  # One tensor is read while another is packed.


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    quantize: str | None = None,
    revision: str | None = None,
    native: bool | None = None,
    mesh: Mesh | str | None = None,
    replicate: bool = False,
    offload: bool | str | os.PathLike[str] = False,
    kv_cache: str | None = None,
    base: str | os.PathLike[str] | None = None,
) -> Transformer:
    """Loads a model, with its tokenizer and EOS ids in `.info`.

    Args:
        name_or_folder: A hub name, a folder with config.json and safetensors weights, a GGUF file,
            or one on the hub as "owner/repo:Q4_K_M". A folder of trained heads gives those heads,
            for `drafters.Medusa` or `drafters.Eagle`. A peft LoRA adapter gives its base model,
            with the adapter merged.
        dtype: "float32", "bfloat16" or, on XLA, "float16". By default, the checkpoint's precision
            with the native kernels, float32 on a CPU without them, and bfloat16 on an accelerator.
            A GPU without bfloat16, such as a T4, takes float16.
        quantize: "int16", "int8" or "int4" weights. Those that were published quantized keep
            their values, unless this makes them smaller or `dtype` is "float32".
        revision: A branch, tag or commit on the hub.
        native: False gives plain XLA weights, which can be differentiated. By default, the CPU
            kernels are used where they can run.
        mesh: A mesh with the axes "data" and "model", or a text such as "data=2,model=4". The
            layers are split over "model", and the rows of a batch over "data".
        replicate: Gives each device of the mesh a whole copy instead, which suits a small draft.
        offload: For a model larger than memory. On the CPU, the weights are paged in from a file
            in the user's cache, or in the folder given here. On an accelerator, the layers stay in
            host memory and are brought over one at a time.
        kv_cache: "float32" or "float16": the type of keys and values on the CPU kernels. By default
            it is float16 with weights of 8 bits or fewer, and otherwise float32.
        base: For an adapter, the hub name or folder of its base model, in place of the one that
            it names.
    """
    name = os.fspath(name_or_folder) if isinstance(name_or_folder, os.PathLike) else name_or_folder
    if not isinstance(name, str) or not name:
        raise SpecdecError(f"The model must be a hub name or a folder, not {name!r:.60}.")
    check_switch("replicate", replicate)
    check_type("base", base, str | os.PathLike | None, "a hub name or a folder")
    paged = _is_paged(offload, mesh)
    on_host = bool(offload) and not paged
    placement = Placement.choose(dtype, quantize, native, mesh, replicate, on_host)
    precision = placement.precision
    precision.cache_type(kv_cache)  # A bad one is refused before any download.
    if saved.holds_heads(name):
        unused = {"revision": revision, "offload": offload, "kv_cache": kv_cache, "base": base}
        for option in filter(unused.get, unused):
            raise SpecdecError(f"{name} is a folder of heads, to which {option} does not apply.")
        return cast(Any, saved.load_heads(name, precision))
    if files := find_gguf(name, revision):
        found = _open_gguf(name, files, base)
    else:
        found = _open_folder(name, revision, base, placement, paged)
    blueprint = found.blueprint
    check_mesh(name, blueprint, mesh)
    blueprint, tensors = blueprint.adapt(found.tensors)
    recipes, structure = jax.tree.flatten(blueprint.recipes())
    tensors = without_idle_biases(tensors, {name for x in recipes for name in x.sources})
    with explained(f"Cannot load {name}."):
        check_tensors(recipes, tensors)
    if not paged:
        check_fit(name, blueprint, placement, tensors)
    cache_type = precision.cache_type(kv_cache, (recipe.dtype(tensors) for recipe in recipes))
    info = found.info(blueprint.vocab_size)
    _warn_if_widened(name, recipes, tensors, precision)

    source = _Source(recipes, tensors, precision, found)
    read = functools.partial(read_weights, recipes, tensors, [placement] * len(recipes))
    if paged:
        store.forbid("timings")  # A pass may wait for the disk, unlike others of these shapes.
        path = offloading.file_for(None if isinstance(offload, bool) else offload, source.name)
        arrays = offloading.map_weights(path, source.version(), source.shapes(), source.convert)
    elif _is_kept(placement) and not source.has_changed():
        arrays = kept_weights.map_or_read(source.name, source.version(), source.shapes(), read)
    else:
        arrays = read()
    return assemble(blueprint, jax.tree.unflatten(structure, arrays), placement, info, cache_type)


def check_mesh(name: str, blueprint: Blueprint, mesh: object) -> None:
    if mesh is not None and isinstance(blueprint, EncoderDecoderBlueprint):
        raise unsupported("A mesh", name)


def assemble(
    blueprint: Blueprint, params: Any, placement: Placement, info: ModelInfo, cache_type: str | None
) -> Transformer:
    model = blueprint.build(params, placement.precision, info)
    if isinstance(model, Transformer):
        model = dataclasses.replace(model, is_split=placement.shards > 1, kv_cache=cache_type)
    elif isinstance(model, EncoderDecoder):
        model = dataclasses.replace(
            model, model=dataclasses.replace(model.model, kv_cache=cache_type)
        )
    return cast(Transformer, model)


@dataclasses.dataclass(frozen=True)
class _Checkpoint:
    """A model whose files have been found, and whose weights are still to be read."""

    path: Path
    blueprint: Blueprint
    tensors: Tensors
    info: Callable[[int], ModelInfo]
    """From the vocabulary's size."""
    opened: float
    files: tuple[Path, ...]
    """What its settings were read from."""
    adapter_files: tuple[Path, ...] = ()


def _open_gguf(name: str, files: list[Path], base: object) -> _Checkpoint:
    from specdec.checkpoints.gguf.model import read_model

    _refuse_base(name, base)
    opened = time.time()
    blueprint, tensors, info = read_model(name, files)
    return _Checkpoint(files[0], blueprint, tensors, lambda _: info, opened, tuple(files))


def _open_folder(
    name: str,
    revision: str | None,
    base: str | os.PathLike[str] | None,
    placement: Placement,
    paged: bool,
) -> _Checkpoint:
    describe = functools.partial(_describe, name, None if paged else placement, base=base)
    own = folder = find_checkpoint(name, revision, vet=describe, select=text_names)
    opened = time.time()
    if is_adapter(files_in(own)):
        folder, blueprint, tensors = _merge_adapter(name, own, base, placement, paged)
    else:
        blueprint, tensors = describe(folder), _list_weights(folder)

    def info(vocab_size: int) -> ModelInfo:
        return read_info(name, folder, vocab_size, own)

    adapter = () if own == folder else (own / ADAPTER_CONFIG, own / ADAPTER)
    return _Checkpoint(own, blueprint, tensors, info, opened, (folder / CONFIG,), adapter)


def _list_weights(folder: Path) -> Tensors:
    return join_parts(scheme_of(read_json(folder / CONFIG)), list_tensors(folder, text_names))


def _warn_if_widened(
    name: str, recipes: list[Recipe], tensors: Tensors, precision: Precision
) -> None:
    """Says what it costs that some quantized weights have no form of their own size."""
    schemes, published, held = set(), 0, 0
    for recipe in recipes:
        sources = [x for x in map(tensors.get, recipe.sources) if isinstance(x, QuantizedTensor)]
        dtype = recipe.dtype(tensors)
        if sources and (dtype == "float32" or any(each.is_widened for each in sources)):
            schemes |= {x.scheme for x in sources if x.is_widened} or {x.scheme for x in sources}
            published += sum(each.nbytes for each in sources)
            held += precision.nbytes(recipe.parameter, dtype)
    if schemes and precision.quantize is None:
        warnings.warn(
            f"Some matrices of {name} ({', '.join(sorted(schemes))}) are widened, from "
            f"{published / 1e6:,.1f} MB to {held / 1e6:,.1f} MB, since specdec has no form of "
            "their size. quantize='int8' or 'int4' rounds them again, to take less.",
            stacklevel=3,
        )


def _merge_adapter(
    name: str, folder: Path, given: str | os.PathLike[str] | None, placement: Placement, paged: bool
) -> tuple[Path, Blueprint, Tensors]:
    """The folder of the adapter's base model, and that model with the adapter merged."""
    with explained(f"Cannot use the {ADAPTER_CONFIG} of {name}."):
        adapter = Adapter.from_folder(folder, None if given is None else os.fspath(given))
    describe = functools.partial(_describe, adapter.base, None if paged else placement)
    try:
        if is_gguf_name(adapter.base):
            raise SpecdecError("It is in GGUF, and adapters are merged only into safetensors.")
        base = find_checkpoint(adapter.base, adapter.base_revision, describe, text_names)
        if is_adapter(files_in(base)):
            raise SpecdecError(f"{adapter.base} is an adapter itself.")
        blueprint, tensors = describe(base), _list_weights(base)
    except SpecdecError as error:
        remedy = " The option `base` names another copy of it." if given is None else ""
        raise SpecdecError(
            f"Cannot load the base model of the adapter {name}. {error}{remedy}"
        ) from error
    precision = placement.precision
    widen = precision.dtype == "float32" or precision.quantize is not None
    with explained(f"Cannot merge the adapter {name}."):
        return base, *adapter.merge(blueprint, tensors, widen=widen)


def _is_kept(placement: Placement) -> bool:
    return store.keeps("weights") and placement.is_default and jax.default_backend() == "cpu"


def _is_paged(offload: object, mesh: object) -> bool:
    """Whether the weights are to lie in a file."""
    if not isinstance(offload, bool | str | os.PathLike) or offload == "":
        raise SpecdecError(f"offload must be True, False or a folder, not {offload!r:.60}.")
    paged = bool(offload) and jax.default_backend() == "cpu"
    if paged and mesh is not None:
        raise SpecdecError("On the CPU, offload works on one device. Leave mesh or offload out.")
    return paged


@dataclasses.dataclass(frozen=True)
class _Source:
    """What a file of converted weights is made from."""

    recipes: list[Recipe]
    tensors: Tensors
    precision: Precision
    checkpoint: _Checkpoint

    @property
    def name(self) -> str:
        return f"{self.checkpoint.path.resolve()} {self.precision}"

    @functools.cached_property
    def _stats(self) -> list[tuple[str, os.stat_result]]:
        files = sorted({*self.checkpoint.files, *(each.path for each in self.tensors.values())})
        return [(file.name, file.stat()) for file in (*files, *self.checkpoint.adapter_files)]

    def version(self) -> str:
        sources = [(name, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, x in self._stats]
        return f"{PANEL_VERSION} {sources}"

    def has_changed(self) -> bool:
        """If so, the recipes may come from older files than `version` names."""
        return any(stat.st_ctime > self.checkpoint.opened for _, stat in self._stats)

    def shapes(self) -> list[Any]:
        return [self.precision.abstract(x.parameter, x.dtype(self.tensors)) for x in self.recipes]

    def convert(self, i: int) -> Any:
        return self.precision.convert(self.recipes[i].parameter, self.recipes[i].make(self.tensors))


def read_weights(recipes: list[Recipe], tensors: Tensors, placements: list[Placement]) -> list[Any]:
    def convert(i: int) -> Any:
        recipe, placement = recipes[i], placements[i]
        if placement.is_default:
            return placement.precision.store(recipe.parameter, recipe.make(tensors))
        return placement.store(recipe.parameter, recipe.dtype(tensors), recipe.reader(tensors))

    # Largest first, so that their temporary copies come and go while memory is still empty.
    order = sorted(range(len(recipes)), key=lambda i: -recipes[i].parameter.size)
    with ThreadPoolExecutor(_READERS) as pool:
        arrays = dict(zip(order, pool.map(convert, order), strict=True))
    return [arrays[i] for i in range(len(recipes))]


def _describe(
    name: str, placement: Placement | None, folder: Path, base: object = None
) -> Blueprint:
    """Reads config.json, and refuses all that can be refused without the weights."""
    _refuse_base(name, base)
    config = read_json(folder / CONFIG)
    refuse_head(name, config)
    with explained(f"Cannot use the {CONFIG} of {name}."):
        blueprint = read_blueprint(config)
    if placement is not None and scheme_of(config) is None:
        check_fit(name, blueprint, placement, None)
    return blueprint


def _refuse_base(name: str, base: object) -> None:
    if base is not None:
        raise SpecdecError(f"{name} is a whole model, and `base` applies only to an adapter.")


def check_fit(
    name: str, blueprint: Blueprint, placement: Placement, tensors: Tensors | None
) -> None:
    """Without `tensors`, assumes the smallest type that they could have."""
    recipes = jax.tree.leaves(blueprint.recipes())
    memory.check_fit(name, [(each.parameter, each.dtype(tensors)) for each in recipes], placement)
