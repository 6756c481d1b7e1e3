"""Turns a hub name or a path into a local folder, downloading only what is needed."""

import contextlib
import os
import re
import time
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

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

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
# tokenizer.json comes last, so that its presence in the cache vouches for the others.
_SMALL_FILES = (
    INDEX,
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer.json",
)
_TIMEOUT_SECONDS = 20
_BUSY = (429, 500, 502, 503, 504)
_WAITS_SECONDS = (1, 2, 4, 8)
_LONGEST_WAIT_SECONDS = 60


def find_checkpoint(
    name: str, revision: str | None, vet: Callable[[Path], object], select: Select = select_all
) -> Path:
    """The folder of a checkpoint or adapter. A complete cached copy spares asking the hub.

    `vet` sees the folder as soon as it has config.json, and can spare a download by raising.
    Shards that hold none of the tensors that `select` wants are not downloaded.
    """
    if revision is not None and not (isinstance(revision, str) and revision):
        raise SpecdecError(f"revision must name a branch, tag or commit, not {revision!r:.60}.")
    local = os.path.expanduser(name)
    if os.path.isdir(local):
        if revision is not None:
            raise SpecdecError(f"{name} is a folder, which has no revisions. Leave revision out.")
        _config_file(files_in(Path(local)), name)
        return Path(local)
    if os.path.exists(local):
        refuse_gguf([".gguf"] if _is_gguf(local) else [], name)
        raise SpecdecError(f"{name} is a file. Pass the folder with {CONFIG} and the weights.")
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError as error:
        # llama.cpp names a file of a repository as "owner/model-GGUF:Q4_K_M", or by its path.
        refuse_gguf([".gguf"] if re.search(r"(?i)\.gguf$|gguf:", name) else [], name)
        raise SpecdecError(
            f"{name!r:.200} is neither a folder nor a hub name such as 'openai-community/gpt2'. "
            "Check the spelling."
        ) from error

    cached = _cached_weights(name, revision, select)
    if cached and (cached / _SMALL_FILES[-1]).is_file():
        return cached
    try:
        return _retry(lambda: _download(name, revision, vet, select), name)
    except SpecdecError:
        raise
    except Exception as error:  # The HTTP client, and so its errors, vary with the hub's version.
        if cached:
            return cached
        raise _explain(error, name, revision) from error


def _cached_weights(name: str, revision: str | None, select: Select) -> Path | None:
    """The cached folder, if it has the config and all of the selected weights."""
    found = (
        hub.try_to_load_from_cache(name, file, revision=revision) for file in (CONFIG, ADAPTER)
    )
    config = next((path for path in found if isinstance(path, str)), None)
    if config is None:
        return None
    folder = Path(config).parent
    present = files_in(folder)
    try:
        return folder if present.issuperset(weight_files(folder, present, name, select)) else None
    except SpecdecError:
        return None


def _download(
    name: str, revision: str | None, vet: Callable[[Path], object], select: Select
) -> Path:
    listing = hub.HfApi().model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
    present = {file.rfilename for file in listing.siblings or ()}
    folder = Path(hub.hf_hub_download(name, _config_file(present, name), revision=revision)).parent
    if not is_adapter(present):
        vet(folder)
    # The folder is named after its commit, which keeps the files together if the branch moves.
    for file in _SMALL_FILES:
        if file in present:
            hub.hf_hub_download(name, file, revision=folder.name)
    for file in weight_files(folder, present, name, select):
        hub.hf_hub_download(name, file, revision=folder.name)
    return folder


def _retry(download: Callable[[], Path], name: str) -> Path:
    """Tries again while the hub is busy. Its client does that for only some of the requests."""
    for wait in _WAITS_SECONDS:
        try:
            return download()
        except Exception as error:
            response = _busy_response(error)
            if response is None:
                raise
            asked = response.headers.get("Retry-After", "")
            seconds = min(int(asked), _LONGEST_WAIT_SECONDS) if asked.isdecimal() else wait
            message = f"The hub answered {response.status_code} for {name}."
            warnings.warn(f"{message} Trying again in {seconds} s.", stacklevel=2)
            time.sleep(seconds)
    return download()


def _busy_response(error: BaseException) -> Any:
    """The client raises some HTTP errors itself, and others as the cause of a cache miss."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((r for r in responses if r is not None and r.status_code in _BUSY), None)


def _is_gguf(path: str) -> bool:
    """By its content too, since Ollama's files have no suffix."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(4) == b"GGUF" or path.lower().endswith(".gguf")
    return False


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
