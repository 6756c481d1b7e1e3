"""A server of the tests' own on loopback, with a tiny model that writes bytes."""

import contextlib
import dataclasses
import threading

import openai
import pytest

import specdec
from experiments.common.tiny_model import write_bytes
from specdec.runtime.scheduler import Scheduler
from specdec.serving.access import LOCAL
from specdec.serving.server import Server, listen, url_of
from specdec.serving.service import Defaults, Service


@dataclasses.dataclass
class Running:
    client: openai.OpenAI
    service: Service
    server: Server
    thread: threading.Thread
    port: int


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    write_bytes(folder := tmp_path_factory.mktemp("bytes"))
    return folder


@pytest.fixture(scope="session")
def engine(folder):
    model, drafter = specdec.load(folder), specdec.drafters.Lookup()
    with specdec.Engine(model, drafter=drafter, batch_size=2, capacity=256) as engine:
        yield engine


@pytest.fixture
def start(engine):
    """Starts a server, with the options of `Service`."""

    def started(*api_keys, grace=0, access=LOCAL, max_new_tokens=12, **options):
        service = Service(engine, "tiny/bytes", Defaults(max_new_tokens=max_new_tokens), **options)
        listener = stack.enter_context(listen("127.0.0.1", 0))
        server, url = Server(service, api_keys, grace, access), url_of(listener)
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=(*api_keys, "-")[0], max_retries=0)
        return Running(stack.enter_context(client), service, server, thread, port)

    with contextlib.ExitStack() as stack:
        yield started


@pytest.fixture
def client(start):
    return start().client


@pytest.fixture
def gate(monkeypatch):
    """The engine decodes nothing until this is set."""
    opened, step = threading.Event(), Scheduler.step
    monkeypatch.setattr(Scheduler, "step", lambda *a, **k: opened.wait() and step(*a, **k))
    yield opened
    opened.set()


@pytest.fixture
def submitted(engine, monkeypatch):
    """The requests that reach the engine."""
    handles, submit = [], engine.submit

    def recorded(*arguments, **options):
        handles.append(handle := submit(*arguments, **options))
        return handle

    monkeypatch.setattr(engine, "submit", recorded)
    return handles
