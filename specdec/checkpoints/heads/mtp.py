"""The multi-token prediction head that lies in a target's own checkpoint, as `mtp.*`."""

import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from specdec.checkpoints.blueprint import Tensors
from specdec.checkpoints.families import read_blueprint, scheme_of
from specdec.checkpoints.families.multimodal import text_config, text_names
from specdec.checkpoints.heads.blueprint import HeadBlueprint
from specdec.checkpoints.hub import CONFIG, complete_snapshot
from specdec.checkpoints.quantized import join_parts
from specdec.checkpoints.tensors import (
    INDEX,
    SINGLE,
    files_in,
    list_tensors,
    read_header,
    weight_files,
)
from specdec.contracts import Model
from specdec.errors import SpecdecError
from specdec.io.files import read_json
from specdec.models import Transformer
from specdec.models.attention import Attention
from specdec.models.heads import MtpHead
from specdec.models.heads.draft_head import TargetSpec

_PREFIX = "mtp."
_MODULES = {
    "fuse": "fc",
    "embedding_norm": "pre_fc_norm_embedding",
    "feature_norm": "pre_fc_norm_hidden",
    "target_norm": "target_norm",
}


def has_builtin_head(target: Model) -> bool:
    """Whether the target's own checkpoint holds a head, which `drafters.load` gives by its name."""
    if not isinstance(target, Transformer) or target.info.folder is None:
        return False
    folder = Path(target.info.folder)
    is_single = (folder / SINGLE).is_file()
    names = (
        read_header(folder / SINGLE) if is_single else read_json(folder / INDEX).get("weight_map")
    )
    return f"{_PREFIX}fc.weight" in (names or ())


def means_builtin_head(name: object, target: Model) -> bool:
    """Whether `name` is the target's own checkpoint, and that is meant to hold a head."""
    folder = target.info.folder
    if folder is None or not isinstance(name, str | os.PathLike):
        return False
    path = os.path.realpath(os.path.expanduser(name))
    if os.fspath(name) != target.info.name and path != os.path.realpath(folder):
        return False
    if has_builtin_head(target):
        return True
    if text_config(read_json(Path(folder, CONFIG))).get("mtp_num_hidden_layers"):
        raise SpecdecError(
            f"The config of {name} announces a multi-token prediction head, but the checkpoint has "
            "no mtp.* tensors. transformers drops them on saving. Use the original checkpoint as "
            "the target, or another draft."
        )
    return False


def read(target: Any) -> tuple[HeadBlueprint, Tensors]:
    """The head of a target that has one, and its tensors. Fetches any shards that are missing."""
    name, folder = target.info.name, Path(target.info.folder)
    present = files_in(folder)
    is_whole = present.issuperset(weight_files(folder, present, name, _select))
    if not is_whole and folder != Path(name).expanduser().absolute():
        folder = complete_snapshot(folder, _select)
    config = read_json(folder / CONFIG)
    return describe(config), join_parts(scheme_of(config), list_tensors(folder, _select))


def describe(target_config: dict[str, Any]) -> HeadBlueprint:
    """The head's layer is like the target's last one with attention, and has the same names."""
    model: Any = read_blueprint(target_config)
    config, layers = model.config, map(model.config.layer, range(model.config.layers))
    attending = [layer for layer in layers if isinstance(layer.mixer, Attention)]
    head = MtpHead(
        {},
        dataclasses.replace(config, layers=1, stack=tuple(attending[-1:])),
        taps=(config.layers,),
        target=TargetSpec(config.width, config.layers),
    )
    naming = dataclasses.replace(model.naming, modules={**model.naming.modules, **_MODULES})
    return HeadBlueprint(head, naming)


def _select(names: Collection[str]) -> dict[str, str]:
    """The head's tensors, and the target's final norm."""
    norms = (name for name, short in text_names(names).items() if short == "model.norm.weight")
    own = {name: name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX)}
    return own | dict.fromkeys(norms, "target_norm.weight")
