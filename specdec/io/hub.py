"""Turns a hub name or a path into a local folder, downloading only what is needed."""

import os
from collections.abc import Callable
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from specdec.errors import SpecdecError
from specdec.io.tensors import INDEX, Select, files_in, select_all, weight_files

CONFIG = "config.json"
# tokenizer.json comes last, so that its presence in the cache vouches for the others.
_SMALL_FILES = (
    INDEX,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.json",
)
_TIMEOUT_SECONDS = 20


def find_checkpoint(
    name: str, revision: str | None, vet: Callable[[Path], object], select: Select = select_all
) -> Path:
    """The folder of a checkpoint. A complete cached copy is used without asking the hub.

    `vet` sees the folder as soon as it has config.json, and can spare a download by raising.
    Shards that hold none of the tensors that `select` wants are not downloaded.
    """
    if revision is not None and not (isinstance(revision, str) and revision):
        raise SpecdecError(f"revision must name a branch, tag or commit, not {revision!r:.60}.")
    local = os.path.expanduser(name)
    if os.path.isdir(local):
        if revision is not None:
            raise SpecdecError(f"{name} is a folder, which has no revisions. Leave revision out.")
        if CONFIG not in files_in(Path(local)):
            raise _no_config(name)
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
    if cached and (cached / _SMALL_FILES[-1]).is_file():
        return cached
    try:
        return _download(name, revision, vet, select)
    except SpecdecError:
        raise
    except Exception as error:  # The HTTP client, and so its errors, vary with the hub's version.
        if cached:
            return cached
        raise _explain(error, name, revision) from error


def _cached_weights(name: str, revision: str | None, select: Select) -> Path | None:
    """The cached folder, if it has the config and all of the selected weights."""
    config = hub.try_to_load_from_cache(name, CONFIG, revision=revision)
    if not isinstance(config, str):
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
    if CONFIG not in present:
        raise _no_config(name)
    folder = Path(hub.hf_hub_download(name, CONFIG, revision=revision)).parent
    vet(folder)
    # The folder is named after its commit, which keeps the files together if the branch moves.
    for file in _SMALL_FILES:
        if file in present:
            hub.hf_hub_download(name, file, revision=folder.name)
    for file in weight_files(folder, present, name, select):
        hub.hf_hub_download(name, file, revision=folder.name)
    return folder


def _no_config(name: str) -> SpecdecError:
    return SpecdecError(
        f"{name} has no {CONFIG}. Use a checkpoint that transformers' `save_pretrained` wrote."
    )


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
