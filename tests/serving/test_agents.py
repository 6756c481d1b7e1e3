"""Tool calls and reasoning through the server, from a checkpoint that follows a script."""

import json

import openai
import pytest

import specdec
from experiments.common import scripted_model, tool_loops

MODEL, REASONING = "tiny/bytes", "".join(scripted_model.REASONING)
ASKED = [{"role": "user", "content": "When?"}]
SCHEMA = {
    "type": "object",
    "properties": {"harbour": {"enum": ["Eastquay", "Westquay"]}},
    "required": ["harbour"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "high_water", "parameters": SCHEMA}}]
CALL = specdec.ToolCall("high_water", {"harbour": "Westquay"})


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    scripted_model.write(folder := tmp_path_factory.mktemp("scripted"))
    with specdec.Engine(specdec.load(folder), batch_size=1) as engine:
        yield engine


@pytest.fixture
def client(start):
    return start(max_new_tokens=200).client


def chat(client, **parameters):
    given = {"model": MODEL, "messages": ASKED, "tools": TOOLS, "seed": 0} | parameters
    return client.chat.completions.create(**given)


def calls_of(message):
    functions = (call.function for call in message.tool_calls or ())
    return [specdec.ToolCall(each.name, json.loads(each.arguments)) for each in functions]


def test_the_library_gives_a_reply_that_can_go_back_into_the_chat(engine):
    handle = engine.submit(ASKED, chat_options={"tools": TOOLS})
    reply = handle.result().reply
    assert reply == specdec.Reply("", REASONING, (CALL,))
    assert specdec.Reply.joined([piece.reply for piece in handle]).to_dict() == reply.to_dict()
    assert handle.result().text.startswith(f"<think>{REASONING}</think><tool_call>")
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "14:32"}
    second = engine.submit([*ASKED, reply.to_dict(), result], chat_options={"tools": TOOLS})
    assert second.result().reply == specdec.Reply(scripted_model.ANSWER)
    assert '"arguments": {"harbour"' in engine.target.info.tokenizer.decode(second.prompt_tokens)
    raw = engine.submit(handle.prompt_tokens).result()
    assert raw.reply == specdec.Reply(raw.text)


def test_calls_and_reasoning_come_whole_and_streamed(client):
    whole = chat(client, n=2)
    with client.chat.completions.stream(model=MODEL, messages=ASKED, n=2) as stream:
        untooled = stream.get_final_completion().choices[1]
    assert (untooled.finish_reason, untooled.message.content[:11]) == ("stop", "<tool_call>")
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat(client, n=2, stream=True):
        state.handle_chunk(chunk)
    choices = [*whole.choices, *state.get_final_completion().choices]
    for choice in choices:
        assert (choice.finish_reason, calls_of(choice.message)) == ("tool_calls", [CALL])
        assert choice.message.reasoning_content == REASONING and not choice.message.content
    assert len({choice.message.tool_calls[0].id for choice in choices}) == 4
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * 5


def test_reasoning_effort_switches_thinking(client):
    for effort, expected in [("none", None), ("high", REASONING)]:
        message = chat(client, reasoning_effort=effort).choices[0].message
        assert (getattr(message, "reasoning_content", None), calls_of(message)) == (
            expected,
            [CALL],
        )


@pytest.mark.parametrize("budget", [0, 2, 3, 50])
def test_a_budget_closes_the_reasoning_and_the_answer_follows(client, budget):
    message = chat(client, extra_body={"thinking_token_budget": budget}).choices[0].message
    assert getattr(message, "reasoning_content", "") == "".join(scripted_model.REASONING[:budget])
    assert calls_of(message) == [CALL]


def test_a_budget_holds_in_reasoning_that_the_prompt_opened(engine):
    begun = [*ASKED, {"role": "assistant", "content": "<think>"}]
    result = engine.submit(begun, processors=[specdec.processors.ThinkingBudget(1)]).result()
    assert result.reply.reasoning == scripted_model.REASONING[0]


def test_a_call_can_be_forced_where_the_model_would_answer(client):
    called = chat(client).choices[0].message
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "14:32"}
    for choice in ("required", {"type": "function", "function": {"name": "high_water"}}):
        reply = chat(client, messages=[*ASKED, called, result], tool_choice=choice)
        assert calls_of(reply.choices[0].message) == [CALL]


def test_a_schema_holds_after_reasoning_within_its_budget(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    budget = {"thinking_token_budget": 2}
    message = chat(client, tools=[], response_format=wanted, extra_body=budget).choices[0].message
    assert message.reasoning_content == "".join(scripted_model.REASONING[:2])
    assert list(json.loads(message.content)) == ["harbour"]


@pytest.mark.parametrize("name", tool_loops.LOOPS)
def test_a_client_runs_a_tool_and_gets_the_answer(client, name):
    asked = []
    answer = tool_loops.LOOPS[name](str(client.base_url), MODEL, tool_loops.recording_tool(asked))
    assert (asked, answer) == (["Westquay"], scripted_model.ANSWER)
