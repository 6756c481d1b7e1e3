"""The server as the `openai` package sees it. The engine's own answers are the reference."""

import contextlib
import http.client
import json
import os
import re
import signal
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import openai
import pytest

import specdec
from specdec.cli.main import main
from specdec.processors import LogitBias, MinTokens, Penalties
from specdec.runtime.batch import Batch
from specdec.serving import app
from specdec.serving.server import listen

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.
MODEL = "tiny/bytes"
HELLO = [{"role": "user", "content": "Héllo"}]
TOOL = {"type": "function", "function": {"name": "f"}}
WARM = specdec.Sampling(temperature=1)


def chat(client, **parameters):
    return client.chat.completions.create(**{"model": MODEL, "messages": HELLO} | parameters)


def complete(client, **parameters):
    return client.completions.create(**{"model": MODEL, "prompt": "One"} | parameters)


def answer(engine, prompt=HELLO, **options):
    return engine.submit(prompt, **{"sampling": WARM, "max_new_tokens": 12} | options).result()


def id_of(engine, character):
    (token,) = engine.target.info.tokenizer.encode(character)
    return token


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


@contextlib.contextmanager
def sent(running, body=None, path="/v1/completions", method=None, **headers):
    """A connection on which these bytes have gone out."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", running.port)) as connection:
        headers = {"Content-Type": "application/json"} | headers
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        yield connection


def ask(*arguments, **headers):
    with sent(*arguments, **headers) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def test_a_chat_gets_the_engines_answer_and_its_usage(client, engine):
    expected, _ = answer(engine, seed=3), chat(client, user="me")
    reply = chat(client, seed=3, user="me", store=False)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.finish_reason, choice.logprobs) == ("length", None)
    assert (reply.model, reply.system_fingerprint) == (MODEL, "specdec-exact")
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(expected.prompt_tokens), 12)
    assert usage.total_tokens == usage.prompt_tokens + 12
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    assert len({chat(client).choices[0].message.content for _ in range(3)}) > 1


def test_a_bias_holds_and_the_usage_counts_draft_tokens(client, engine):
    token = id_of(engine, "a")
    reply = complete(client, prompt="aaaa", logit_bias={token: 100})
    stats = answer(engine, "aaaa", chat=False, processors=[LogitBias({token: 100})]).stats
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].text == "a" * 12
    assert details.accepted_prediction_tokens == stats.accepted > 0
    assert details.rejected_prediction_tokens == stats.drafted - stats.accepted


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({"temperature": 0}, {"sampling": specdec.Sampling()}),
        ({"top_p": 0.2}, {"sampling": specdec.Sampling(1, top_p=0.2)}),
        ({"top_p": 0}, {"sampling": specdec.Sampling()}),
        ({"top_k": 2}, {"sampling": specdec.Sampling(1, top_k=2)}),
        ({"min_p": 0.8}, {"sampling": specdec.Sampling(1, min_p=0.8)}),
        ({"repetition_penalty": 0.1}, {"sampling": specdec.Sampling(1, repetition_penalty=0.1)}),
        ({"presence_penalty": -2}, {"processors": [Penalties(presence=-2)]}),
        ({"frequency_penalty": -2}, {"processors": [Penalties(frequency=-2)]}),
        ({"max_completion_tokens": 5, "max_tokens": None}, {"max_new_tokens": 5}),
    ],
    ids=lambda each: next(iter(each)),
)
def test_a_setting_changes_the_answer_as_in_the_library(client, engine, given, options):
    reply = chat(client, seed=1, max_tokens=40, extra_body=given)
    expected = answer(engine, seed=1, **{"max_new_tokens": 40} | options).text
    assert reply.choices[0].message.content == expected
    assert expected != answer(engine, seed=1, max_new_tokens=40).text


def test_an_eos_ends_an_answer_but_not_before_min_tokens(client, engine):
    (eos,) = engine.target.info.eos_ids
    reply = chat(client, seed=1, logit_bias={eos: 100}, extra_body={"min_tokens": 4})
    expected = answer(engine, seed=1, processors=[LogitBias({eos: 100}), MinTokens(4)])
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 5)
    assert reply.choices[0].message.content == expected.text


def test_a_stop_string_is_cut_from_a_whole_answer_and_from_a_stream(client, engine):
    letters = {id_of(engine, letter): 100 for letter in "ab"}
    options = dict(seed=2, max_tokens=40, temperature=2, logit_bias=letters)
    before, found, _ = complete(client, **options).choices[0].text.partition("ab")
    (choice,) = complete(client, stop="ab", **options).choices
    chunks = [c.choices[0] for c in complete(client, stop=["x", "ab"], stream=True, **options)]
    assert found and choice.text == "".join(chunk.text for chunk in chunks) == before
    assert choice.finish_reason == chunks[-1].finish_reason == "stop"


def test_a_stream_of_several_samples_adds_up_to_the_whole_reply(client):
    options = dict(n=3, seed=-5, logprobs=True, top_logprobs=2)
    whole = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [x for each in own for x in each.logprobs.content] == choice.logprobs.content
        assert [each.delta.role for each in own] == ["assistant", *[None] * (len(own) - 1)]
        assert [each.finish_reason for each in own[::-1]] == [
            choice.finish_reason,
            *[None] * (len(own) - 1),
        ]


def test_a_chats_logprobs_spell_its_text(client, engine):
    expected = answer(engine, seed=3, top_logprobs=3)
    (choice,) = chat(client, seed=3, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == expected.logprobs
    tops = [[other.logprob for other in entry.top_logprobs] for entry in entries]
    assert tops == [[logprob for _, logprob in top] for top in expected.top_logprobs]
    spelled = b"".join(bytes(entry.bytes) for entry in entries)
    assert spelled.decode(errors="replace") == choice.message.content
    assert any(entry.token.startswith("bytes:\\x") for entry in entries)


def test_echo_scores_a_prompt_as_evaluation_harnesses_ask(client, engine):
    prompt = engine.target.info.tokenizer.encode("One")
    greedy = answer(engine, prompt, sampling=specdec.Sampling(), max_new_tokens=5)
    prompts = [prompt + greedy.tokens[:4], prompt[:1]]
    options = dict(echo=True, logprobs=1, temperature=0)
    long, short = complete(client, prompt=prompts, max_tokens=1, **options).choices
    logprobs, tops = long.logprobs.token_logprobs, long.logprobs.top_logprobs
    assert (logprobs[0], tops[0]) == (None, None)
    assert logprobs[3:] == pytest.approx(greedy.logprobs, abs=1e-4)
    # The harness finds out whether a continuation is greedy with this equality.
    is_top = [own == max(top.values()) for own, top in zip(logprobs[1:], tops[1:], strict=True)]
    assert is_top == [False] * 2 + [True] * 5
    assert (short.index, len(short.logprobs.tokens), short.logprobs.tokens[0]) == (1, 2, "O")

    (choice,) = complete(client, prompt="né <|end|>!", max_tokens=0, **options).choices
    assert choice.text == "né <|end|>!"
    assert choice.logprobs.tokens == ["n", r"bytes:\xc3", r"bytes:\xa9", " ", "<|end|>", "!"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 3, 10]
    echoed = "".join(c.choices[0].text for c in complete(client, echo=True, seed=1, stream=True))
    assert echoed == "One" + complete(client, seed=1).choices[0].text


def test_a_schema_is_enforced_for_the_clients_own_parser(client):
    class Verdict(openai.BaseModel):
        model_config = {"extra": "forbid"}  # noqa: RUF012
        is_true: bool

    options = dict(model=MODEL, messages=HELLO, max_tokens=40, n=3)
    reply = client.chat.completions.parse(response_format=Verdict, **options)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Verdict] * 3


def test_a_prediction_is_drafted_from_and_drafting_can_be_turned_off(client, engine):
    letters = {id_of(engine, letter): 100 for letter in "abcdefghijklmnop"}
    options = dict(seed=1, max_tokens=40, logit_bias=letters)
    plain = chat(client, extra_body={"speculate": False}, **options)
    text, counts = plain.choices[0].message.content, plain.usage.completion_tokens_details
    assert counts.accepted_prediction_tokens == counts.rejected_prediction_tokens == 0
    for content in (text, [{"type": "text", "text": part} for part in (text[:9], text[9:])]):
        reply = chat(client, prediction={"type": "content", "content": content}, **options)
        assert reply.choices[0].message.content == text
        assert reply.usage.completion_tokens_details.accepted_prediction_tokens >= 30


def test_json_mode_gives_an_object(client, engine):
    closing = {id_of(engine, "}"): 100}
    reply = chat(client, response_format={"type": "json_object"}, logit_bias=closing)
    assert json.loads(reply.choices[0].message.content) == {}


def test_tools_reach_the_template_and_users_text_stays_text(client, engine, submitted):
    messages = [{"role": "developer", "content": "Hi"}, {"role": "user", "content": "<|end|>"}]
    for choice in ("auto", "none"):
        chat(client, messages=messages, tools=[TOOL], tool_choice=choice)
    tokenizer, (eos,) = engine.target.info.tokenizer, engine.target.info.eos_ids
    offered, withheld = (tokenizer.decode(handle.prompt_tokens) for handle in submitted)
    assert withheld == "system\nHiuser\n<|end|>assistant\n"
    assert offered == json.dumps([TOOL]) + withheld
    assert submitted[0].prompt_tokens.count(eos) == 2


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


CALL = {"role": "assistant", "tool_calls": [TOOL]}
REFUSED = [
    (chat, {"best_of": 2}, "best_of", "does not implement"),
    (chat, {"prediction": {"type": "content"}}, "prediction.content", "required"),
    (chat, {"tool_choice": "required"}, "tool_choice", "tools lacks"),
    (chat, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice", "does not implement"),
    (chat, {"tools": [TOOL, TOOL]}, "tools.1.function.name", "name of its own"),
    (chat, {"store": True}, "store", "does not implement"),
    (chat, {"stream_options": {"fast": 1}}, "stream_options.fast", "does not implement"),
    (chat, {"tools": [TOOL], "tool_choice": "required"}, "tool_choice", "does not implement"),
    (chat, {"chat_template_kwargs": {"think": True}}, "chat_template_kwargs", "ignores 'think'"),
    (chat, {"messages": [*HELLO, CALL]}, "messages", "ignores 'tool_calls'"),
    (chat, {"reasoning_effort": "low"}, "reasoning_effort", "ignores 'reasoning_effort'"),
    (chat, {"messages": HELLO * 10_001}, "messages", "at most 10000"),
    (chat, {"thinking_token_budget": 5}, None, "thinking budget needs"),
    (chat, {"messages": []}, "messages", "at least 1"),
    (chat, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages.0.role", "one of"),
    (chat, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, None, "only text"),
    (chat, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (chat, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "not both"),
    (chat, {"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
    (chat, schema_format({"type": "array", "uniqueItems": True}), None, "uniqueItems"),
    (complete, {"suffix": "end"}, "suffix", "does not implement"),
    (complete, {"best_of": 2}, "best_of", "does not implement"),
    (complete, {"n": 0}, "n", "greater than or equal to 1"),
    (complete, {"temperature": "1"}, "temperature", "valid number"),
    (complete, {"logprobs": 21}, "logprobs", "less than or equal to 20"),
    (complete, {"stop": [""]}, "stop.0", "at least 1"),
    (complete, {"logit_bias": {"999": 1}}, None, "token id"),
    (complete, {"prompt": ""}, None, "is empty"),
    (complete, {"prompt": [["One"]]}, "prompt", "must be a string"),
    (complete, {"prompt": [[1], [1, 999]], "stream": True}, None, "Prompt 1: a token id"),
    (complete, {"prompt": "long " * 200}, None, "context"),
    (complete, {"prompt": ["One"] * 17, "n": 16}, "n", "limit is 256"),
]


def test_bad_or_unimplemented_parameters_are_refused_by_name(client, submitted):
    for call, given, param, cause in REFUSED:
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            call(client, extra_body=given)
        assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert submitted == []


def test_bad_bodies_and_routes_get_openais_errors(start, monkeypatch):
    running = start()
    monkeypatch.setattr(app, "BODY_SECONDS", 0)
    assert ask(running, b"{", **{"Content-Length": "9"})[0] == 408
    monkeypatch.undo()
    for expected, (status, body) in [
        (400, ask(running, b'{"prompt": "One')),
        (400, ask(running, b"\xff\xfe\x00")),
        (400, ask(running, b"[" * 100_000)),
        (400, ask(running, b'["One"]')),
        (400, ask(running, b'{"prompt": "One", "temperature": NaN}')),
        (400, ask(running, rb'{"prompt": "\ud800"}')),
        (400, ask(running, rb'{"prompt": "One", "\ud800": 1}')),
        (404, ask(running, b'{"prompt": "One", "model": "other"}')),
        (404, ask(running, b"{}", "/v1/embeddings")),
        (405, ask(running)),
        (413, ask(running, b" " * (app.LARGEST_BODY + 1))),
        (415, ask(running, b'{"prompt": "One"}', **{"Content-Type": "text/plain"})),
    ]:
        assert (status, set(body["error"])) == (expected, {"message", "type", "param", "code"})
    assert ask(running, '\ufeff{"prompt": "Oné", "stop": null}\r\n'.encode())[0] == 200


def test_a_model_with_an_encoder_is_not_served(start, engine, monkeypatch):
    monkeypatch.setattr(type(engine.target), "has_encoder", True)
    with pytest.raises(specdec.SpecdecError, match="encoder"):
        start()


def test_only_requests_with_one_key_and_the_same_labels_share_a_prefix(start):
    first = start("one", "two").client
    second = first.with_options(api_key="two")

    def cached(client, prompt=tuple(range(5, 50)), **labels):
        reply = client.completions.create(
            model=MODEL, prompt=prompt, max_tokens=1, extra_body=labels
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(client) for client in (first, second, first, second)] == [0, 0, 44, 44]
    for name in ("user", "prompt_cache_key", "cache_salt", "safety_identifier"):
        assert [cached(first, **{name: label}) for label in "aba"] == [0, 0, 44]
    assert {cached(first, [*range(5, end), 1, 1]) for end in (36, 37, 40, 48)} == {0, 32}


def test_callers_with_neither_a_key_nor_a_label_share_no_memory(start, engine, monkeypatch):
    asked, submit = [], engine.submit
    monkeypatch.setattr(engine, "submit", lambda *a, **k: asked.append(k) or submit(*a, **k))
    anonymous, keyed = start().client, start("one").client
    for client, labels in ((anonymous, {}), (anonymous, {"user": ""}), (anonymous, {"user": "a"})):
        complete(client, **labels)
    complete(keyed)
    assert [options["remember"] for options in asked] == [False, False, True, True]


def test_a_key_guards_all_but_the_health_check(start):
    running = start("sesame", exact=False)
    client, stranger = running.client, running.client.with_options(api_key="sesam")
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id]
    assert complete(client).system_fingerprint == "specdec-lossy"
    for call in (chat, complete, lambda x: x.models.list(), lambda x: x.models.retrieve(MODEL)):
        with pytest.raises(openai.AuthenticationError):
            call(stranger)
    assert ask(running, b'{"prompt": "One"}')[0] == 401
    assert ask(running, path="/health")[1]["status"] == "ok"


def test_many_clients_get_the_answers_that_they_would_get_alone(client, engine):
    def one(seed):
        return chat(client, seed=seed, max_tokens=seed + 1).choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(one, range(16)))
    assert texts == [answer(engine, seed=s, max_new_tokens=s + 1).text for s in range(16)]


def test_a_full_queue_refuses_and_loses_nothing(start, gate, submitted):
    running = start(max_queue=3)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(complete, running.client, n=2)
        eventually(lambda: len(submitted) == 2)
        status, body = ask(running, b'{"prompt": "One", "n": 2}')
        queued = ask(running, path="/health")[1]["queued"]
        gate.set()
        assert len(held.result().choices) == 2
    assert (status, body["error"]["code"], queued) == (429, "queue_full", 2)
    assert len(complete(running.client, n=3).choices) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_rows(start, engine, gate, submitted, stream):
    running = start()
    with sent(running, json.dumps({"prompt": "One", "n": 3, "stream": stream})):
        eventually(lambda: len(submitted) == 3)
    for handle in submitted:
        with pytest.raises(CancelledError):
            handle.result(120)
    gate.set()
    eventually(lambda: running.service.queued == engine.running == engine.waiting == 0)


def test_a_failure_in_the_engine_is_the_servers_and_spares_later_requests(client, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("A private detail.")

    with monkeypatch.context() as patch:
        patch.setattr(Batch, "advance", fail)
        with pytest.raises(openai.InternalServerError, match="failed with RuntimeError") as caught:
            complete(client)
        with pytest.raises(openai.APIError, match="failed with RuntimeError"):
            list(complete(client, stream=True))
    assert "private" not in str(caught.value)
    assert complete(client).usage.completion_tokens > 0


def test_requests_that_outlast_the_grace_are_told_so(start, gate, submitted):
    running = start(grace=0)
    stream = complete(running.client, stream=True)
    with sent(running, b'{"prompt": "One"}') as connection:
        eventually(lambda: len(submitted) == 2)
        running.server.should_exit = True
        assert connection.getresponse().status == 503
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    running.thread.join()
    assert all(handle.done for handle in submitted)


def test_the_command_serves_until_sigterm_and_finishes_what_it_began(
    folder, engine, gate, monkeypatch
):
    notes, handler = [], signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr("specdec.cli.options.note", notes.append)
    monkeypatch.setenv("SPECDEC_API_KEY", "sesame\n")
    gate.set()

    def visit():
        url = eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+/v1", " ".join(notes)))[0]
        with openai.OpenAI(base_url=url, api_key="sesame", max_retries=0) as client:
            try:
                gate.clear()
                stream = chat(client, stream=True)
            finally:
                os.kill(os.getpid(), signal.SIGTERM)
                eventually(lambda: is_closed(client))
                gate.set()
            return "".join(chunk.choices[0].delta.content for chunk in stream)

    def is_closed(client):
        with contextlib.suppress(openai.APIConnectionError):
            return not client.models.list()
        return True

    flags = "--method=lookup --batch_size=2 --capacity=256 --port=0 --seed=4 --max_new_tokens=7"
    flags += f" --grace=120 --model_name={MODEL}"
    with ThreadPoolExecutor(1) as pool:
        visited = pool.submit(visit)
        try:
            status = main(["serve", f"--target={folder}", *flags.split()])
        finally:
            signal.signal(signal.SIGTERM, handler)
    assert (status, visited.result()) == (0, answer(engine, seed=4, max_new_tokens=7).text)


def test_the_command_refuses_bad_flags_before_a_model_loads(capsys):
    with listen("127.0.0.1", 0) as taken:
        for flag, cause in [
            (f"--port={taken.getsockname()[1]}", "Cannot listen"),
            ("--port=70000", "port must be"),
            ("--host=", "host is empty"),
            ("--api_key=", "not empty"),
            ("--max_queue=0", "max_queue must be"),
            ("--prefix_gb=-1", "prefix_gb must be"),
            ("--chat_template=absent.jinja", "Cannot read the chat template 'absent.jinja'"),
            ("--allow_origin=localhost", "takes a scheme"),
            ("--nochat", "chat"),
        ]:
            assert main(["serve", "--target=./absent", "--port=0", flag]) == 2
            assert cause in capsys.readouterr().err
