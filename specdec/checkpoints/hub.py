"""Turns a hub name or a path into a local folder, downloading only what is needed."""

import contextlib
import functools
import json
import os
import re
import time
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import parse_ratelimit_headers, validate_repo_id

from specdec.checkpoints.tensors import (
    ADAPTER,
    ADAPTER_CONFIG,
    INDEX,
    Select,
    files_in,
    is_adapter,
    refuse_gguf,
    select_all,
    weight_files,
)
from specdec.errors import SpecdecError
from specdec.io.files import read_json

_T = TypeVar("_T")

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_SMALL_FILES = (
    INDEX,
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer.json",
)
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[\w.-]+\.jinja")
_TURN_MARKER = re.compile(r"im_start|header_id|[<_|]turn|<\|(user|start)\|>|\[INST\]")
_TEMPLATE_APART_SINCE = (4, 52)
"""The release of transformers that first saved a chat template in a file of its own."""
_TIMEOUT_SECONDS = 20
_BUSY = (429, 500, 502, 503, 504)
_WAITS_SECONDS = (1, 2, 4, 8)
_LONGEST_WAIT_SECONDS = 300
"""The window in which the hub counts requests."""


def find_checkpoint(
    name: str,
    revision: str | None,
    vet: Callable[[Path], object],
    select: Select | None = select_all,
) -> Path:
    """The folder of a checkpoint or adapter. A complete cached copy spares asking the hub.

    `vet` sees the folder as soon as it has config.json, and can spare a download by raising.
    Shards that hold none of the tensors that `select` wants are not downloaded, and with None no
    weights are.
    """
    check_revision(revision)
    local = os.path.expanduser(name)
    if os.path.isdir(local):
        if revision is not None:
            raise SpecdecError(f"{name} is a folder, which has no revisions. Leave revision out.")
        _config_file(files_in(Path(local)), name)
        return Path(local)
    if os.path.exists(local):
        raise SpecdecError(f"{name} is a file. Pass the folder with {CONFIG} and the weights.")
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError as error:
        raise SpecdecError(
            f"{name!r:.200} is neither a folder nor a hub name such as 'openai-community/gpt2'. "
            "Check the spelling."
        ) from error

    cached = _cached_weights(name, revision, select)
    if cached is None:
        return from_hub(lambda: _download(name, revision, vet, select), name, revision)
    if not _lacking(name, cached)[0]:
        return cached
    try:
        # A cached copy is completed from its own commit, which spares new weights.
        return _retry(lambda: _download(name, cached.name, vet, select), name)
    except SpecdecError:
        raise
    except Exception as error:  # The HTTP client, and so its errors, vary with the hub's version.
        if needed := _needed(name, cached):
            raise SpecdecError(
                f"The cached copy of {name} lacks {needed[0]}, and the hub could not be asked for "
                f"it ({type(error).__name__}). Load the model once with the hub in reach. If it "
                f"has no such file, pass the folder {cached}."
            ) from error
        return cached


def complete_snapshot(folder: Path, select: Select) -> Path:
    """Fetches more shards into a folder of the hub's cache, whose path names model and commit."""
    if folder.parent.name != "snapshots":
        return folder
    name = folder.parents[1].name.removeprefix("models--").replace("--", "/")
    return find_checkpoint(name, folder.name, vet=lambda _: None, select=select)


def check_revision(revision: object) -> None:
    if revision is not None and not (isinstance(revision, str) and revision):
        raise SpecdecError(f"revision must name a branch, tag or commit, not {revision!r:.60}.")


def list_repository(name: str, revision: str | None) -> set[str]:
    listing = hub.HfApi().model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
    return {file.rfilename for file in listing.siblings or ()}


def from_hub(download: Callable[[], _T], name: str, revision: str | None) -> _T:
    """Runs a download that has no cached copy to fall back on, and explains its failure."""
    try:
        return _retry(download, name)
    except SpecdecError:
        raise
    except Exception as error:
        raise _explain(error, name, revision) from error


def _lacking(name: str, folder: Path) -> tuple[list[str], bool]:
    """The small files that a cached copy may lack, and whether the hub is known to have them.

    Other programs share the cache, and fill it file by file.
    """
    # Only snapshot_download stores a listing, and only in newer versions of the library.
    with contextlib.suppress(Exception):
        listed = [file.path for file in hub.get_cached_repo_tree(name, revision=folder.name)]
        return [file for file in _small_files(listed) if not (folder / file).is_file()], True
    known = functools.partial(hub.try_to_load_from_cache, name, revision=folder.name)
    return [file for file in _SMALL_FILES if known(file) is None], False


def _needed(name: str, folder: Path) -> list[str]:
    """The lacking files that the model has, by the cache's listing or else by the other files."""
    lacking, is_listed = _lacking(name, folder)
    if is_listed or not (folder / "tokenizer.json").is_file():
        return lacking if is_listed else []
    settings = folder / "tokenizer_config.json"
    if settings.name in lacking:
        return [settings.name]
    if "chat_template.jinja" not in lacking or read_json(settings).get("chat_template"):
        return []
    version = re.findall(r"\d+", str(read_json(folder / CONFIG).get("transformers_version", 5)))
    is_apart = tuple(map(int, version)) >= _TEMPLATE_APART_SINCE
    added = json.dumps(read_json(folder / "tokenizer.json").get("added_tokens"))
    return ["chat_template.jinja"] if is_apart and _TURN_MARKER.search(added) else []


def _small_files(present: Collection[str]) -> list[str]:
    return [x for x in sorted(present) if x in _SMALL_FILES or _NAMED_TEMPLATE.fullmatch(x)]


def _note_absent(folder: Path, files: Collection[str]) -> None:
    """Leaves the marks with which the hub's library remembers that a commit has no such file."""
    with contextlib.suppress(OSError):
        for file in files:
            mark = folder.parents[1] / ".no_exist" / folder.name / file
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def _cached_weights(name: str, revision: str | None, select: Select | None) -> Path | None:
    """The cached folder, if it has the config and all of the selected weights."""
    found = (
        hub.try_to_load_from_cache(name, file, revision=revision) for file in (CONFIG, ADAPTER)
    )
    config = next((path for path in found if isinstance(path, str)), None)
    if config is None:
        return None
    folder = Path(config).parent
    if select is None:
        return folder
    present = files_in(folder)
    try:
        return folder if present.issuperset(weight_files(folder, present, name, select)) else None
    except SpecdecError:
        return None


def _download(
    name: str, revision: str | None, vet: Callable[[Path], object], select: Select | None
) -> Path:
    present = list_repository(name, revision)
    folder = Path(hub.hf_hub_download(name, _config_file(present, name), revision=revision)).parent
    if not is_adapter(present):
        vet(folder)
    # The folder is named after its commit, which keeps the files together if the branch moves.
    for file in _small_files(present):
        hub.hf_hub_download(name, file, revision=folder.name)
    _note_absent(folder, set(_SMALL_FILES) - present)
    for file in weight_files(folder, present, name, select) if select else ():
        hub.hf_hub_download(name, file, revision=folder.name)
    return folder


def _retry(download: Callable[[], _T], name: str) -> _T:
    """Tries again while the hub is busy. Its client does that for only some of the requests."""
    for wait in _WAITS_SECONDS:
        try:
            return download()
        except Exception as error:
            response = _busy_response(error)
            if response is None:
                raise
            asked, limit = response.headers.get("Retry-After", ""), None
            if response.status_code == 429:
                limit = parse_ratelimit_headers(response.headers)
            seconds = int(asked) if asked.isdecimal() else limit.reset_in_seconds if limit else wait
            seconds = min(seconds, _LONGEST_WAIT_SECONDS)
            message = f"The hub answered {response.status_code} for {name}."
            warnings.warn(f"{message} Trying again in {seconds} s.", stacklevel=2)
            time.sleep(seconds)
    return download()


def _busy_response(error: BaseException) -> Any:
    """The client raises some HTTP errors itself, and others as the cause of a cache miss."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((r for r in responses if r is not None and r.status_code in _BUSY), None)


def _config_file(present: Collection[str], name: str) -> str:
    refuse_gguf(present, name)
    if is_adapter(present):
        return ADAPTER_CONFIG
    if CONFIG not in present:
        raise SpecdecError(
            f"{name} has no {CONFIG}. Use a checkpoint that transformers' `save_pretrained` wrote."
        )
    return CONFIG


def _explain(error: Exception, name: str, revision: str | None) -> SpecdecError:
    if isinstance(error, hub_errors.GatedRepoError):
        return SpecdecError(
            f"{name} is gated. Accept its terms on its hub page, then run `hf auth login` or set "
            "HF_TOKEN."
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return SpecdecError(f"{name} has no revision {revision!r}. Pick one from its hub page.")
    if isinstance(error, hub_errors.RemoteEntryNotFoundError):
        return SpecdecError(
            f"A file that {name} lists is missing from the hub. Try another revision."
        )
    if (response := _busy_response(error)) is not None:
        return SpecdecError(
            f"{name} is not in the cache, and the hub is busy or down: it answered "
            f"{response.status_code} {len(_WAITS_SECONDS) + 1} times. Try again later. Setting "
            "HF_TOKEN raises the limit on requests."
        )
    status = error.response.status_code if isinstance(error, hub_errors.HfHubHTTPError) else None
    if isinstance(error, hub_errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return SpecdecError(
            f"{name} is not a folder, and the hub has no such model that you may read. Check the "
            "spelling. For a private model, run `hf auth login` or set HF_TOKEN."
        )
    cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
    return SpecdecError(
        f"{name} is not in the cache and could not be downloaded ({cause}). Check the network, "
        "HF_HUB_OFFLINE and the free disk space, or pass a folder that holds the model."
    )
