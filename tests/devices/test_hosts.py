"""Two processes of the ordinary command, on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

import specdec
from specdec import SpecdecError
from specdec.methods.setups import Setup
from tests.checkpoints import write_checkpoint, write_tokenizer

PATIENCE_SECONDS = 600


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1))


@contextlib.contextmanager
def hosts(folder, *flags_of_each):
    # The CPU's collectives listen on whatever address the machine's name has.
    with contextlib.suppress(OSError):
        if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
            pytest.skip("this machine's name does not stand for 127.0.0.1")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "specdec", "generate", f"--target={folder}", "--json"]
    command += [f"--coordinator=127.0.0.1:{port}", "--processes=2", "--mesh=model=4"]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_NUM_CPU_DEVICES": "2", "XDG_CACHE_HOME": str(folder / "cache")}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)
    processes = [
        subprocess.Popen([*command, f"--process_id={i}", *flags], **pipes)
        for i, flags in enumerate(flags_of_each)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_two_hosts_agree_on_a_seed_and_give_the_tokens_of_one(folder):
    flags = ["--prompt=abcabc", "--temperature=0.8", "--max_new_tokens=12", "--method=lookup"]
    with hosts(folder, [*flags, "--mesh=data=2,model=2"], [*flags, "--mesh=data=2,model=2"]) as two:
        outputs = [process.communicate(timeout=PATIENCE_SECONDS) for process in two]
        assert [process.returncode for process in two] == [0, 0], outputs
    first, second = (json.loads(out) for out, _ in outputs)
    options = dict(
        sampling=specdec.Sampling(temperature=0.8), max_new_tokens=12, seed=first["seed"]
    )
    assert first == second
    assert first["tokens"] == specdec.generate(specdec.load(folder), "abcabc", **options).tokens


@pytest.mark.matrix
def test_when_one_host_dies_the_other_ends_with_an_error(folder):
    (prompts := folder / "prompts.txt").write_text("abc\n" * 100_000)
    flags = [f"--prompts={prompts}", "--method=plain", "--max_new_tokens=8"]
    with hosts(folder, flags, flags) as (first, second):
        answer = json.loads(first.stdout.readline())
        second.kill()
        _, complaint = first.communicate(timeout=PATIENCE_SECONDS)
    assert (
        answer["tokens"] == specdec.generate(specdec.load(folder), "abc", max_new_tokens=8).tokens
    )
    assert first.returncode != 0
    assert "another host" in complaint


@pytest.mark.matrix
@pytest.mark.parametrize(
    "other", [["--prompt=b", "--method=plain"], ["--prompt=a", "--method=jacobi"]]
)
def test_hosts_with_different_prompts_or_methods_are_refused(folder, other):
    with hosts(folder, ["--prompt=a", "--method=plain"], other) as two:
        for process in two:
            assert "different prompts" in process.communicate(timeout=PATIENCE_SECONDS)[1]
            assert process.returncode == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ("127.0.0.1", 2, 0),
        ("127.0.0.1:99999", 2, 0),
        ("127.0.0.1:1234", 2),
        ("127.0.0.1:1234", 2, 2),
    ],
)
def test_bad_addresses_and_numbers_are_refused(arguments, monkeypatch):
    monkeypatch.delattr("jax.distributed.initialize")
    with pytest.raises(SpecdecError, match=r"HOST:PORT|process_id must be"):
        specdec.join_hosts(*arguments)


@pytest.mark.parametrize("field", [{"shard_draft": True}, {"processes": 2}, {"coordinator": "a:1"}])
def test_flags_without_effect_are_refused(field):
    with pytest.raises(SpecdecError, match="applies only with"):
        Setup(target="model", **field)
