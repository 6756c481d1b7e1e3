"""Downloads, against a small imitation of the hub on loopback."""

import hashlib
import http.server
import json
import shutil
import threading
import time
import types

import huggingface_hub
import numpy as np
import pytest
import tokenizers
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from specdec import drafters
from specdec.checkpoints.loading import load
from specdec.errors import SpecdecError
from specdec.models import from_arrays
from tests.checkpoints import edit_json, write_checkpoint, write_tokenizer
from tests.heads import tiny
from tests.quantized import write_gguf

NAME = "someone/tiny"
COMMIT = "c0ffee" + "0" * 34


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        if hub.is_down:
            return
        if hub.busy and path.endswith(hub.busy[0][1]) and self.command == hub.busy[0][0]:
            self.answer(hub.busy.pop(0)[2], error="Busy")
        elif path.removeprefix(f"/api/models/{NAME}") in (
            "",
            "/revision/v1",
            f"/revision/{COMMIT}",
        ):
            files = [{"rfilename": file.name} for file in hub.folder.iterdir()]
            self.answer(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode())
        elif path.startswith(f"/api/models/{NAME}/revision/"):
            self.answer(404, error="RevisionNotFound")
        elif not path.startswith(f"/{NAME}/resolve/"):
            self.answer(401, error="RepoNotFound")
        elif hub.is_gated:
            self.answer(401, error="GatedRepo")
        else:
            self.answer(200, (hub.folder / path.rpartition("/")[2]).read_bytes())

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header(*(("X-Error-Code", error) if error else ("X-Repo-Commit", COMMIT)))
        if status == 429:
            self.send_header(*self.server.wait)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("hub"), shard="60KB"))


@pytest.fixture
def hub(original, tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder = shutil.copytree(original, tmp_path / "served")
    server.requests, server.is_down, server.is_gated = [], False, False
    server.wait = "Retry-After", 3
    server.busy = []  # The method, the path's end and the status of each refusal to come.
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def fetched(hub):
    return {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}


@pytest.mark.parametrize("revision", [None, "v1"])
def test_only_needed_files_are_fetched_and_only_once(hub, capsys, revision):
    needed = {file.name for file in hub.folder.iterdir()}
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "README.md"):
        (hub.folder / extra).write_text("unused")
    assert load(NAME, revision=revision).info.name == NAME
    assert fetched(hub) == needed
    assert capsys.readouterr().out == ""
    hub.requests.clear()
    assert load(NAME, revision=revision).info.tokenizer is not None
    assert hub.requests == []


def test_arrays_fetch_no_weights_and_load_then_does(hub):
    arrays = {k: x for file in hub.folder.glob("*.safetensors") for k, x in load_file(file).items()}
    assert from_arrays(NAME, arrays).info.tokenizer is not None
    assert not any(file.endswith(".safetensors") for file in fetched(hub))
    hub.requests.clear()
    from_arrays(NAME, arrays)
    assert hub.requests == []
    assert load(NAME).info.name == NAME


def test_a_shard_without_tensors_of_the_text_model_is_not_fetched(hub):
    index = hub.folder / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    edit_json(index, weight_map=places | {"mtp.fc.weight": "mtp.safetensors"})
    (hub.folder / "mtp.safetensors").write_text("unused")
    load(NAME)
    assert "mtp.safetensors" not in fetched(hub)
    hub.requests.clear()
    load(NAME)
    assert hub.requests == []


@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_built_in_head_fetches_its_own_shard(hub, tmp_path, is_adapted):
    shutil.rmtree(hub.folder)
    write_tokenizer(write_checkpoint(hub.folder, "qwen3_5"))
    tensors = load_file(hub.folder / "model.safetensors")
    (hub.folder / "model.safetensors").unlink()
    places = {name: f"{name.startswith('mtp.')}.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({k: x for k, x in tensors.items() if places[k] == file}, hub.folder / file)
    edit_json(hub.folder / "model.safetensors.index.json", weight_map=places)
    name = str(tmp_path) if is_adapted else NAME
    if is_adapted:
        settings = {"peft_type": "LORA", "base_model_name_or_path": NAME}
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
        save_file({}, tmp_path / "adapter_model.safetensors")
    target = load(name)
    assert "True.safetensors" not in fetched(hub)
    assert drafters.load(name, target).heads.kind == "mtp"


def test_a_head_is_fetched_only_for_a_target_that_fits(hub, original):
    shutil.rmtree(hub.folder)
    shutil.copytree(tiny.FILES / "trained", hub.folder)
    with pytest.raises(SpecdecError, match="a vocabulary of 32"):
        drafters.load(NAME, load(original))
    assert "model.safetensors" not in fetched(hub)
    assert drafters.load(NAME, tiny.target()).heads.kind == "eagle3"


@pytest.mark.parametrize("lost", ["model-00002-*", "tokenizer.json"])
def test_an_incomplete_cache_is_completed(hub, tmp_path, lost):
    load(NAME)
    (file,) = (tmp_path / "cache").glob(f"*/snapshots/*/{lost}")
    file.unlink()
    assert load(NAME).info.tokenizer is not None
    assert file.exists()


def cache_all_but(hub, lost, listed):
    """As another program fills the cache. Only `snapshot_download` leaves a listing there."""
    files = [file.name for file in hub.folder.iterdir()]
    for file in set(files) - {lost}:
        huggingface_hub.hf_hub_download(NAME, file)
    return [types.SimpleNamespace(path=file) for file in files] if listed else None


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("lost", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_cache_that_another_program_filled_loses_no_template(hub, monkeypatch, lost, listed):
    template = "{{ messages[0].content }}"
    if lost == "chat_template.jinja":
        (hub.folder / lost).write_text(template)
    else:
        edit_json(hub.folder / lost, chat_template=template)
    backend = tokenizers.Tokenizer.from_file(str(hub.folder / "tokenizer.json"))
    backend.add_special_tokens([] if listed else ["<|im_start|>"])
    backend.save(str(hub.folder / "tokenizer.json"))
    if tree := cache_all_but(hub, lost, listed):
        monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *_, **__: tree)
    hub.is_down = True
    with pytest.raises(SpecdecError, match=f"cached copy of {NAME} lacks {lost}"):
        load(NAME)
    hub.is_down = False
    assert load(NAME).info.tokenizer.has_chat_template
    hub.requests.clear()
    assert load(NAME).info.tokenizer.has_chat_template and hub.requests == []


def test_a_whole_copy_from_another_program_loads_when_the_hub_is_down(hub):
    cache_all_but(hub, None, False)
    hub.is_down = True
    assert load(NAME).info.tokenizer is not None


def test_a_cached_model_without_a_tokenizer_loads_when_the_hub_is_down(hub):
    (hub.folder / "tokenizer.json").unlink()
    load(NAME)
    hub.is_down = True
    assert load(NAME).info.tokenizer is None


def test_no_network_and_no_cached_copy(hub, monkeypatch):
    hub.is_down = True
    with pytest.raises(SpecdecError, match=r"not in the cache.*Check the network"):
        load(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SpecdecError, match=r"not in the cache.*OfflineMode"):
        load(NAME)


@pytest.mark.parametrize("wait", [("Retry-After", 3), ("RateLimit", '"api";r=0;t=3')])
def test_a_busy_hub_is_asked_again(hub, monkeypatch, wait):
    hub.wait = wait
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    hub.busy = [("GET", NAME, 429), ("GET", NAME, 503), ("HEAD", "config.json", 503)]
    hub.busy += [("GET", ".safetensors", 503)]
    with pytest.warns(UserWarning, match="Trying again"):
        assert load(NAME).info.name == NAME
    assert (hub.busy, waits[:2]) == ([], [3, 2])


@pytest.mark.filterwarnings("ignore:The hub answered")
def test_a_hub_that_stays_busy_is_named(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.busy = [("GET", NAME, 503)] * 9
    with pytest.raises(SpecdecError, match="busy or down: it answered 503 5 times"):
        load(NAME)


@pytest.mark.parametrize("has_config", [False, True])
def test_gguf_is_named_wherever_it_lies(hub, has_config):
    for file in hub.folder.iterdir():
        file.unlink()
    (hub.folder / "tiny.Q4_K_M.gguf").write_bytes(b"GGUF\3\0\0\0")
    if has_config:
        edit_json(hub.folder / "config.json", model_type="llama")
    for name in (NAME, hub.folder):
        with pytest.raises(SpecdecError, match=r"is in GGUF, so name one.*tiny.Q4_K_M.gguf"):
            load(name)
    assert fetched(hub) == set()


def test_only_the_named_gguf_is_fetched_and_only_once(hub):
    parts = {f"tiny-BF16-0000{i}-of-00002.gguf": f"qwen3-0000{i}-of-00002.gguf" for i in (1, 2)}
    others = ("tiny.F16.gguf", "mmproj-tiny-F16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf")
    for name, source in (parts | dict.fromkeys(others, "llama.gguf")).items():
        shutil.copy(write_gguf.FILES / source, hub.folder / name)
    for wanted, message in (("Q4_K_M", "has no GGUF.*tiny.F16.gguf"), ("Q8_0", "has 2 GGUF")):
        with pytest.raises(SpecdecError, match=message):
            load(f"{NAME}:{wanted}")
    for name, files in {":bf16": parts, ":F16": others[:1], "/a-Q8_0.gguf": others[2:3]}.items():
        for expected in (set(files), set()):
            hub.requests.clear()
            assert load(NAME + name).config.head_norms == (files is parts)
            assert fetched(hub) == expected
        assert hub.requests == []
    with pytest.raises(SpecdecError, match="no such model"):
        load("someone/else:Q4_K_M")


def test_an_adapter_is_fetched_once_and_merged(hub, original):
    for file in [*hub.folder.glob("model*"), hub.folder / "config.json"]:
        file.unlink()
    settings = dict(peft_type="LORA", base_model_name_or_path=str(original))
    edit_json(hub.folder / "adapter_config.json", **settings)
    norm = {"base_model.model.model.norm.weight": np.full(36, 7, np.float32)}
    save_file(norm, hub.folder / "adapter_model.safetensors")
    load(NAME)
    hub.requests.clear()
    assert np.all(load(NAME).params["final_norm"]["weight"] == 7)
    assert hub.requests == []


def test_unknown_and_gated_models(hub):
    with pytest.raises(SpecdecError, match=r"no such model.*spelling"):
        load("someone/else")
    with pytest.raises(SpecdecError, match="no revision 'v9'"):
        load(NAME, revision="v9")
    with pytest.raises(SpecdecError, match="neither a folder nor a hub name"):
        load("./no/such/folder")
    hub.is_gated = True
    with pytest.raises(SpecdecError, match=r"gated.*HF_TOKEN"):
        load(NAME)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "rwkv"}, "not supported"),
        ({"vocab_size": 2**30, "hidden_size": 2**20}, "GB"),
    ],
)
def test_a_hopeless_model_is_refused_before_its_weights_are_fetched(hub, fields, message):
    edit_json(hub.folder / "config.json", **fields)
    with pytest.raises(SpecdecError, match=message):
        load(NAME)
    assert fetched(hub) == {"config.json"}


def test_pickles_are_not_fetched(hub):
    for file in hub.folder.glob("model*"):
        file.rename(file.with_suffix(".bin"))
    with pytest.raises(SpecdecError, match="only as pickle"):
        load(NAME)
    assert not any(file.endswith(".bin") for file in fetched(hub))
