"""Standard streams that are closed or full, and a config that cannot be written."""

import contextlib
import io
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from specdec.checkpoints.export import export
from specdec.cli import options, streams, tune
from specdec.cli.main import main
from specdec.errors import SpecdecError
from tests.checkpoints import edit_json, write_tokenizer
from tests.training import tiny

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@pytest.mark.parametrize(
    ("stream", "message"),
    [("stdin", "standard input: it is closed"), ("stdout", "Standard output is closed")],
)
def test_a_closed_stream_is_named_before_a_model_loads(stream, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, stream, None)
    assert main(["generate", "--target=missing", "--prompts=-"]) == 2
    assert message in capsys.readouterr().err


def test_a_full_standard_output_is_named(capsys, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["index", "--help"]) == 2
    assert "standard output: No space left on device" in capsys.readouterr().err


def test_a_full_standard_error_stops_nothing(monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", full)
        options.note("Step 1 of 2")
        assert main(["unknown"]) == 2


@pytest.mark.slow
def test_a_closed_standard_error_does_not_reach_standard_output():
    command = ["sh", "-c", '"$0" -m specdec unknown 2>&- <&-', sys.executable]
    done = subprocess.run(command, capture_output=True)
    assert (done.returncode, done.stdout) == (2, b"")


def test_a_tuned_config_that_cannot_be_written_is_shown_and_the_old_one_kept(tmp_path, monkeypatch):
    def fsync(_):
        raise OSError(28, "No space left on device")

    (out := tmp_path / "tuned.json").write_text("old")
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(SpecdecError, match=r'No space left.*\{"method": "lookup"\}'):
        tune._write(out, '{\n"method": "lookup"\n}')
    assert out.read_text() == "old"


@pytest.mark.parametrize("failure", [None, "Another fault", "No space left on device"])
def test_only_a_full_disk_hides_what_threads_say(failure, tmp_path, monkeypatch):
    from specdec.checkpoints import training_state as checkpoints

    monkeypatch.setattr(checkpoints, "SAVING", threading.Event())
    monkeypatch.setattr(streams, "SAVING", checkpoints.SAVING)
    stream = streams.QuietOnFullDisk(written := io.StringIO())

    def say(text):
        (thread := threading.Thread(target=stream.write, args=(text,))).start()
        thread.join()

    def save(*_, **__):
        say("during ")
        if failure:
            raise ValueError(failure)

    say("before ")
    assert written.getvalue() == "before "
    store = checkpoints.Checkpoints(tmp_path)
    monkeypatch.setattr(store._manager, "save", save)
    with pytest.raises(OSError, match=failure) if failure else contextlib.nullcontext():
        store.save(1, {"a": np.zeros(1)})
    store.close()
    stream.write("end")
    is_full = failure == "No space left on device"
    assert written.getvalue() == ("before end" if is_full else "before during end")


@pytest.mark.slow
def test_a_checkpoint_that_does_not_fit_gives_one_message(tmp_path):
    (model := tmp_path / "model").mkdir()
    export(tiny.model(vocab_size=101), model)
    edit_json(write_tokenizer(model) / "config.json", eos_token_id=2)
    (tmp_path / "data.csv").write_text("prompt,answer\nab,cd\nef,gh\n")
    (tmp_path / "run.json").write_text(
        '{"trainer": {"steps": 2, "length": 16, "checkpoint_every": 1}}'
    )
    files = {"config": "run.json", "model": "model", "data": "data.csv", "out": "run"}
    flags = [f"--{name}={tmp_path / file}" for name, file in files.items()]
    limited = ["sh", "-c", 'ulimit -f 8; exec "$0" -m specdec train "$@"', sys.executable]
    # The limit would tear the entries of a shared compilation cache, and Python's bytecode.
    apart = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([*limited, *flags], capture_output=True, text=True, env=apart)
    assert done.returncode == 2 and "File too large" in done.stderr
    assert "Traceback" not in done.stderr
