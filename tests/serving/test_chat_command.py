"""`specdec chat`, with its input from a pipe and from a terminal."""

import io
import sys

import pytest

import specdec
from specdec.cli.main import main
from specdec.runtime.handle import RequestHandle

pytestmark = pytest.mark.slow
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def talk(folder, capsys, monkeypatch):
    def run(typed, *more, is_terminal=False):
        stdin = io.TextIOWrapper(io.BytesIO(typed.encode()))
        stdin.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stdin", stdin)
        flags = "--system=Be brief.", "--method=plain", "--max_new_tokens=6", "--capacity=256"
        return main(["chat", f"--target={folder}", *flags, *more]), *capsys.readouterr()

    return run


def replies(folder, *texts):
    """What `specdec chat` should print for one conversation."""
    messages, printed = [SYSTEM], ""
    with specdec.Engine(specdec.load(folder), batch_size=1, capacity=256) as engine:
        for text in texts:
            messages.append({"role": "user", "content": text})
            answer = engine.submit(messages, max_new_tokens=6).result().text
            messages.append({"role": "assistant", "content": answer})
            printed += f"{answer}\n"
    return printed


def test_each_turn_sees_the_history_until_it_is_cleared(talk, folder):
    status, out, err = talk("\ufeffHi\r\n\nTwo\\\nlinés\n/clear\nAgain\n/exit\nUnread\n")
    assert (status, out) == (0, replies(folder, "Hi", "Two\nlinés") + replies(folder, "Again"))
    # Only the second turn continues a whole text. The third shares less than a page.
    assert err.count("prompt tokens reused") == 1


def test_a_message_that_is_too_long_ends_a_script_but_not_a_conversation(talk, folder):
    typed = f"{'long ' * 200}\nHi\n"
    status, out, err = talk(typed)
    assert (status, out) == (2, "") and "context" in err
    status, out, err = talk(typed, is_terminal=True)
    assert (status, out) == (0, replies(folder, "Hi")) and "The message was dropped" in err


def test_another_template_opens_reasoning_which_goes_to_standard_error(talk, tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}<think>"
    (path := tmp_path / "own.jinja").write_text(f"\ufeff{template}\r\n")
    status, out, err = talk("Hi\n", f"--chat_template={path}")
    assert (status, out) == (0, "\n") and "6 tokens" in err
    path.write_text("{% for %}")
    status, _, err = talk("Hi\n", f"--chat_template={path}")
    assert status == 2 and "TemplateSyntaxError" in err


def test_ctrl_c_stops_only_the_answer(talk, monkeypatch):
    interrupted = []

    def interrupt(handle):
        interrupted.append(handle)
        raise KeyboardInterrupt

    monkeypatch.setattr(RequestHandle, "__iter__", interrupt)
    status, _, err = talk("Hi\nMore\n", is_terminal=True)
    assert (status, err.count("[stopped]")) == (0, 2)
    assert [handle.done for handle in interrupted] == [True, True]
