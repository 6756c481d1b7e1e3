"""specdec chat --target=NAME [--draft=NAME] [--system=TEXT]

A conversation in the terminal. Each line is a message, and a backslash at its end continues it.
/clear starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves. Answers go to standard
output, and reasoning and everything else to standard error.
"""

import contextlib
import importlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from absl import flags

from specdec.cli import engines, generate, options, streams
from specdec.errors import SpecdecError
from specdec.io.escaping import for_terminal
from specdec.methods.setups import Setup
from specdec.models.encoder import refuse_encoder
from specdec.runtime.engine import Engine
from specdec.text.replies import Reply


def define(values: flags.FlagValues) -> None:
    engines.define(values, without=["batch_size"])
    options.define(values, "text", "system", "A system message for the conversation.")


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    setup = engines.setup_of(values, options.setup_fields(values))
    target, setup = engines.load_target(values, setup)
    refuse_encoder(target, "Chatting")
    if not (target.info.tokenizer and target.info.tokenizer.has_chat_template):
        raise SpecdecError(
            f"{target.info.name} has no chat template. Continue plain text with specdec generate."
        )
    system = values["system"].value
    opening = [] if system is None else [{"role": "system", "content": system}]
    engine, settings, _ = engines.load(values, setup, target)
    with engine:
        history = opening
        for text in _messages():
            if text.strip() == "/exit":
                return
            if text.strip() == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": text}]
            try:
                answer = _answer(engine, asked, setup, settings)
            except SpecdecError as error:
                if not sys.stdin.isatty():  # Later lines may depend on this one.
                    raise
                options.note(f"specdec: {error} The message was dropped. /clear starts again.")
            else:
                history = [*asked, answer.to_dict()]


def _answer(engine: Engine, messages: list[Any], setup: Setup, settings: dict[str, Any]) -> Reply:
    """Prints the answer as it comes, and returns what there is of it."""
    request, parts = engine.submit(messages, **settings), []
    is_reasoning = False
    try:
        for piece in request:
            parts.append(part := piece.reply)
            if part.reasoning:
                streams.write_error(for_terminal(part.reasoning))
                is_reasoning = True
            if is_reasoning and (part.content or part.tool_calls):
                streams.write_error("\n\n")
                is_reasoning = False
            calls = (json.dumps(call.to_dict()["function"]) for call in part.tool_calls)
            print(generate.shown(part.content), *calls, sep="\n", end="", flush=True)
    except KeyboardInterrupt:
        request.cancel()
        if not sys.stdin.isatty():
            raise
        print(flush=True)
        options.note("[stopped]")
    else:
        print(flush=True)
        generate.summarize(request.result(), setup)
    return Reply.joined(parts)


def _messages() -> Iterator[str]:
    """The user's messages, without blank ones."""
    if sys.stdin is None:
        raise SpecdecError("Standard input is closed, and chat reads its messages there.")
    if sys.stdin.isatty():
        options.note("/clear starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
        lines = _typed_lines()
    else:
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
        lines = (line.removesuffix("\n") for line in sys.stdin)
    begun = ""
    for line in lines:
        if line.endswith("\\"):
            begun += f"{line[:-1]}\n"
            continue
        if (begun + line).strip():
            yield begun + line
        begun = ""
    if begun.strip():
        yield begun


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # With it, `input` has editing and a history.
    with contextlib.suppress(EOFError):
        while True:
            if not sys.stdout.isatty():  # `input` would write its prompt among the answers.
                streams.write_error("> ")
            yield input("> " if sys.stdout.isatty() else "")
    streams.write_error("\n")
