"""What load generators and operators read, and what keeps one client from hurting another."""

import json
import logging
import socket

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import specdec
from specdec.serving import generation, server
from specdec.serving.access import Access
from tests.serving.test_server import ask, chat, complete, eventually, id_of, sent

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def test_a_load_generator_gets_its_length_and_the_usage_so_far(client, engine):
    options = dict(logit_bias={engine.target.info.eos_ids[0]: 100}, logprobs=True)
    assert chat(client, **options).usage.completion_tokens == 1
    usage = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"ignore_eos": True, "stop": None}
    *chunks, last = chat(client, stream=True, stream_options=usage, extra_body=extra, **options)
    tokens = 0
    for chunk in chunks:
        tokens += len(chunk.choices[0].logprobs.content)
        assert (chunk.usage.completion_tokens, chunk.usage.prompt_tokens) == (
            tokens,
            last.usage.prompt_tokens,
        )
    assert tokens == last.usage.completion_tokens == last.timings["predicted_n"] == 12


def test_acceptance_shows_in_the_response_the_metrics_and_the_log(start, engine, submitted, caplog):
    caplog.set_level(logging.INFO, "specdec")
    running = start("sesame")
    options = dict(prompt="aaaa", logit_bias={id_of(engine, "a"): 100})
    whole, (*_, last) = (complete(running.client, stream=x, **options) for x in (False, True))
    stats, figures = submitted[0].result().stats, whole.metrics["speculative_decoding"]
    histogram = figures["acceptance_histogram"]
    assert sum(histogram) == figures["num_spec_steps"] == stats.offered_by_depth[0]
    assert sum(j * rounds for j, rounds in enumerate(histogram)) == stats.accepted > 0
    assert (whole.timings["draft_n"], last.metrics) == (stats.drafted, whole.metrics)
    with pytest.raises(openai.BadRequestError):
        chat(running.client, extra_body={"chat_template_kwargs": {"A secret": 1}})
    assert ask(running, path="/metrics")[0] == 401
    with sent(running, path="/metrics", Authorization="Bearer sesame") as connection:
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    totals = {}
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    expected = {
        "vllm:spec_decode_num_drafts_total": 2 * sum(histogram),
        "vllm:spec_decode_num_draft_tokens_total": 2 * stats.drafted,
        "vllm:spec_decode_num_accepted_tokens_total": 2 * stats.accepted,
        "vllm:spec_decode_num_accepted_tokens_per_pos_total": 2 * stats.accepted,
        "vllm:generation_tokens_total": 24,
        "vllm:time_to_first_token_seconds_count": 2,
        "specdec:request_errors_total": 2,
    }
    assert {name: totals[name] for name in expected} == expected
    assert f"0 cached, {stats.accepted} of {stats.drafted} draft tokens accepted" in caplog.text
    assert "template ignores" in caplog.text and "invalid_api_key" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize("length", [300, 600, 100_000])
def test_too_long_a_prompt_has_its_code_and_no_error_names_a_path(client, folder, length):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256") as long:
        complete(client, prompt="a" * length)
    with pytest.raises(openai.BadRequestError, match="token id of the model") as other:
        complete(client, prompt=[999])
    assert long.value.code == "context_length_exceeded"
    assert folder.name not in f"{long.value} {other.value}"


def test_only_local_and_allowed_names_are_served(start):
    local, proxied, public = (start(access=Access(x)) for x in ((), ("Llm.test",), None))
    for host, expected in [
        ("localhost:80", [200, 200, 200]),
        ("[::1]:80", [200, 200, 200]),
        ("[::1]", [200, 200, 200]),
        ("llm.test:80", [403, 200, 200]),
        ("127.0.0.1.test", [403, 403, 200]),
    ]:
        assert [ask(x, path="/health", Host=host)[0] for x in (local, proxied, public)] == expected


def test_only_an_allowed_origin_passes_a_preflight(start):
    page = "http://localhost:5173"

    def allowed(running, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization,x-stainless-os"
        with sent(running, None, "/v1/chat/completions", "OPTIONS", **asking) as connection:
            response = connection.getresponse()
            return response.status == 200 and response.getheader("access-control-allow-origin")

    running = start("sesame", access=Access(origins=(f"{page}/",)))
    assert allowed(running, page) == page
    assert not allowed(running, "http://localhost:5174") and not allowed(start(), page)
    with sent(running, path="/v1/models", Origin=page) as connection:
        assert connection.getresponse().getheader("access-control-allow-origin") == page
    with pytest.raises(specdec.SpecdecError, match="takes a scheme"):
        Access(origins=("localhost:5173",))


def test_a_silent_connection_is_closed_but_not_one_that_waits(start, gate, monkeypatch):
    monkeypatch.setattr(server, "STALL_SECONDS", 0.2)
    running = start()
    with sent(running, b'{"prompt": "One"}') as waiting:
        for begun in (b"", b"POST /v1/completions HTTP/1.1\r\nHost: "):
            with socket.create_connection(("127.0.0.1", running.port), 60) as silent:
                silent.sendall(begun)
                assert silent.recv(1) == b""
        gate.set()
        assert waiting.getresponse().status == 200


def test_a_stream_that_is_never_read_holds_no_place_and_is_dropped(start, submitted, monkeypatch):
    monkeypatch.setattr("specdec.serving.formats.Format._name", lambda *_: "a" * 2**21)
    running = start(max_queue=4)
    body = json.dumps({"prompt": "One", "n": 4, "logprobs": 0, "max_tokens": 2, "stream": True})
    with sent(running, body):
        eventually(lambda: len(submitted) == 4 and running.service.queued == 0)
        assert len(complete(running.client, n=4).choices) == 4
    monkeypatch.setattr(server, "STALL_SECONDS", 0.2)
    running = start()
    with sent(running, body):
        eventually(lambda: len(submitted) == 12)
        eventually(lambda: not running.server.server_state.connections)


def test_a_response_has_a_largest_size(client, submitted, monkeypatch):
    monkeypatch.setattr(generation, "MOST_ENTRIES", 40)
    options = dict(n=2, logprobs=3, extra_body={"ignore_eos": True})
    with pytest.raises(openai.BadRequestError, match="more than 40"):
        complete(client, prompt="Longer", echo=True, max_tokens=0, **options)
    assert submitted == []
    choice = complete(client, **options).choices[1]
    assert (len(choice.logprobs.tokens), choice.finish_reason) == (5, "length")
