"""Finds the GGUF files that a name means, and downloads only those."""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

import huggingface_hub as hub

from specdec.checkpoints.hub import check_revision, from_hub, list_repository
from specdec.errors import SpecdecError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.IGNORECASE)
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+)|/(.+\.gguf))", re.IGNORECASE)
_COMPANION = re.compile(r"(.*/)?([^/]*mmproj|imatrix)[^/]*", re.IGNORECASE)  # Not language models.


def find_gguf(name: str, revision: str | None) -> list[Path] | None:
    """The parts of a file, of `owner/repo:QUANT` or of `owner/repo/FILE.gguf`. Otherwise None."""
    local = Path(os.path.expanduser(name))
    if os.path.isfile(local) and _is_gguf(local):
        if revision is not None:
            raise SpecdecError(f"{name} is a file, which has no revisions. Leave revision out.")
        parts = [local.with_name(part) for part in _parts(local.name)]
        if missing := [part for part in parts if not part.is_file()]:
            raise SpecdecError(f"The part {missing[0]} is missing. Download or copy it too.")
        return parts
    if os.path.exists(local):
        return None
    if (found := _ON_HUB.fullmatch(name)) and not os.path.isdir(found[1]):
        check_revision(revision)
        return _from_repository(found[1], found[2] or found[3], revision)
    if name.lower().endswith(".gguf") and (name.count("/") != 1 or os.path.isdir(local.parent)):
        raise SpecdecError(f"There is no file {name!r:.200}. Check the spelling.")
    return None


def is_gguf_name(name: str) -> bool:
    return bool(_ON_HUB.fullmatch(name)) or name.lower().endswith(".gguf")


def _is_gguf(path: Path) -> bool:
    """By its content too, since Ollama's files have no suffix."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return path.suffix.lower() == ".gguf"


def _parts(file: str) -> list[str]:
    """All files of the split model that has this one."""
    if not (split := _PART.fullmatch(file)):
        return [file]
    numbers = range(1, max(int(split[2]), 1) + 1)
    return [f"{split[1]}-{i:05}-of-{split[2]}{file[-5:]}" for i in numbers]


def _from_repository(repository: str, wanted: str, revision: str | None) -> list[Path]:
    if cached := _cached(repository, wanted, revision):
        return cached

    def download() -> list[Path]:
        present = list_repository(repository, revision)
        if len(models := _models(present, wanted)) != 1:
            files = ", ".join(models or _models(present)) or "none"
            raise SpecdecError(
                f"{repository} has {len(models) or 'no'} GGUF models for {wanted!r}. Name one as "
                f"{repository}:QUANT or {repository}/FILE. Its files are: {files:.2000}."
            )
        first, *others = _parts(models[0])
        path = Path(hub.hf_hub_download(repository, first, revision=revision))
        # The folder is named after its commit, which keeps the parts together if the branch moves.
        commit = path.parents[first.count("/")].name
        return [path, *(Path(hub.hf_hub_download(repository, x, revision=commit)) for x in others)]

    return from_hub(download, repository, revision)


def _cached(repository: str, wanted: str, revision: str | None) -> list[Path] | None:
    """A complete cached copy spares asking the hub."""
    root = Path(hub.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    reference = root / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision or ""
    folder = root / "snapshots" / commit
    present = {
        path.relative_to(folder).as_posix() for path in folder.glob("**/*") if path.is_file()
    }
    models = _models(present, wanted) if commit else []
    if len(models) == 1 and present.issuperset(_parts(models[0])):
        return [folder / file for file in _parts(models[0])]
    return None


def _models(present: Collection[str], wanted: str = "") -> list[str]:
    """The first file of each model that is the `wanted` file, or whose name ends in that type."""
    files = (file for file in present if file.lower().endswith(".gguf"))
    if wanted.lower().endswith(".gguf"):
        return [_parts(wanted)[0]] if wanted in present else []
    ending = rf"(.*[-._/])?{re.escape(wanted)}(-\d+-of-\d+)?\.gguf" if wanted else ".*"
    chosen = (file for file in files if re.fullmatch(ending, file, re.IGNORECASE))
    return sorted({_parts(file)[0] for file in chosen if not _COMPANION.fullmatch(file)})
