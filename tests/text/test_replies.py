"""Reasoning and tool calls in each family's format, and histories. Nothing here compiles."""

import json
import pickle
import re

import pytest
import tokenizers

from specdec import Reply, Result, Stats, ToolCall
from specdec.text.tokenizer import Tokenizer
from specdec.text.transcript import Transcript

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"anyOf": [{"$ref": "#/$defs/name"}, {"type": "null"}]},
        "days": {"type": "array", "items": {"type": "integer"}},
        "wet": {"type": "boolean"},
    },
    "$defs": {"name": {"type": "string"}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
ARGUMENTS = {"city": '1é, "a": {b}\n', "days": [1, 2], "wet": True}
JSON, CALL = json.dumps(ARGUMENTS), ToolCall("f", ARGUMENTS)
NAMED = f'{{"name": "f", "arguments": {JSON}}}'
XML = (
    f"<tool_call>\n<function=f>\n<parameter=city>\n{ARGUMENTS['city']}\n</parameter>\n"
    "<parameter=days>\n[1, 2]\n</parameter>\n<parameter=wet>\nTrue\n</parameter>\n</function>\n"
    "</tool_call>"
)
GEMMA = f'<|tool_call>call:f{{city:<|"|>{ARGUMENTS["city"]}<|"|>,days:[1,2],wet:true}}<tool_call|>'
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# What the template mentions, which of that are tokens, and what it writes.
FAMILIES = {
    "json": (TAGS, f"<think>\nHm.\n</think>\n\nOK\n{f'<tool_call> {NAMED} </tool_call> ' * 2}"),
    "xml": ([*TAGS, "<function="], f"<think>Hm.</think>OK\n\n{XML}\n{XML}"),
    "mistral list": (
        ["[TOOL_CALLS]", "[THINK]", "[/THINK]"],
        f"[THINK]Hm.[/THINK]OK[TOOL_CALLS] [{NAMED}, {NAMED}]",
    ),
    "mistral": (
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
        f"[THINK]Hm.[/THINK]OK[TOOL_CALLS]f[ARGS]{JSON}[TOOL_CALLS]f[CALL_ID]a1[ARGS]{JSON}",
    ),
    "llama": (
        ["<|start_header_id|>", "ipython", "<|python_tag|>", *TAGS[:2]],
        f"<think>Hm.</think>OK<|python_tag|>{NAMED}; {NAMED}".replace("arguments", "parameters"),
    ),
    "gemma": (
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
        f"<|channel>thought\nHm.\n<channel|>OK{GEMMA}{GEMMA}",
    ),
    "harmony": (
        ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"],
        "<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>OK<|end|>"
        f"<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{JSON}<|call|>"
        "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json"
        f"<|message|>{JSON}",
    ),
}
PLAIN = "{{ m.content }}"
WHOLE = "{{ m | tojson }}{# tool_calls #}"


def tokenizer_of(family, kind="special", message=PLAIN, opening=""):
    """Its markers are special tokens, ordinary tokens or plain text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|turn|>", "<|done|>"])
    signs = FAMILIES[family][0]
    add = {"special": backend.add_special_tokens, "token": backend.add_tokens, "text": len}[kind]
    add([sign for sign in signs if sign[-1] in ">]"])
    template = (
        f"{{# {' '.join(signs)} #}}{{{{ tools | length if tools }}}}"
        f"{{% for m in messages %}}<|turn|>{message}<|done|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|turn|>{opening}{{% endif %}}"
    )
    return Tokenizer(backend, {"default": template}, {"eos_token": "<|done|>"})


def pieces(tokenizer, written, tools=TOOLS, asked="Hi", **options):
    """What each token of an answer adds, and then its end."""
    chat = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    prompt = tokenizer.encode_chat(chat, {"tools": tools})
    syntax = tokenizer.syntax(prompt, {"tools": tools})
    transcript = Transcript(tokenizer, prompt, syntax=syntax, **options)
    for token in tokenizer.encode(written) if isinstance(written, str) else written:
        if not transcript.stopped:
            transcript.add(token)
    count = len(transcript.pieces)
    return [*(transcript.reply(i, i + 1) for i in range(count)), transcript.reply(count)]


def parsed(*arguments, **options):
    return Reply.joined(pieces(*arguments, **options))


@pytest.mark.parametrize("kind", ["special", "token", "text"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_format_gives_its_reasoning_words_and_calls(family, kind):
    tokenizer, written = tokenizer_of(family, kind), FAMILIES[family][1]
    for options in ({}, {"skip_special_tokens": False}, {"stops": ["Hm.!", "OK!", "}!"]}):
        assert parsed(tokenizer, written, **options) == Reply("OK", "Hm.", (CALL, CALL))
    assert [part.reasoning for part in pieces(tokenizer, written) if part.reasoning] == [*"Hm."]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_off_stays_text(family):
    tokenizer, written = tokenizer_of(family), FAMILIES[family][1]
    reply = parsed(tokenizer, written[: written.index("days") + 4])
    assert (reply.tool_calls, reply.content[:2], reply.content[-4:]) == ((), "OK", "days")


@pytest.mark.parametrize(
    "body", ["[]", "3", '{"name": 1}', '{"name": "f", "arguments": {"x": NaN}}', "[" * 5000]
)
def test_a_malformed_call_stays_text(body):
    written = f"<tool_call>{body}</tool_call>"
    assert parsed(tokenizer_of("json"), written) == Reply(written)


def test_words_are_left_as_they_are():
    tokenizer, words = tokenizer_of("json", "token"), "\n a <think>b</think> <tool_ca \n"
    assert parsed(tokenizer, words) == Reply(words)
    call = f"<tool_call>{NAMED}</tool_call>"
    assert parsed(tokenizer, call, tools=None) == Reply(call)
    spelled = [token for character in call for token in tokenizer.encode(character)]
    assert parsed(tokenizer, spelled) == Reply(call)
    assert parsed(tokenizer, f"<think>{call}") == Reply(reasoning=call)
    assert parsed(tokenizer, tokenizer.encode("aé")[:2]) == Reply("a\N{REPLACEMENT CHARACTER}")


def test_only_the_assistants_own_turn_can_open_the_reasoning():
    opened, written = tokenizer_of("json", "token", opening="<think>\n"), "ab</think>c"
    reply = parsed(opened, written)
    assert (reply, reply.reasoning_tokens) == (Reply("c", "ab"), 3)
    assert parsed(tokenizer_of("json", "token"), written, asked="<think>") == Reply(written)
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>So"}]
    assert parsed(tokenizer_of("json", "token"), written, asked=begun) == Reply("c", "ab")


def test_a_stop_string_ends_the_reply_too():
    tokenizer, written = tokenizer_of("json", "token"), FAMILIES["json"][1]
    assert parsed(tokenizer, written, stops=["m."]) == Reply(reasoning="H")
    assert parsed(tokenizer, written, stops=["</tool_call>"]) == Reply("OK", "Hm.", (CALL,))


def test_llamas_bare_json_is_a_call_only_of_a_tool_on_offer():
    tokenizer, other = tokenizer_of("llama"), '{"name": "Ann", "parameters": {}}'
    assert parsed(tokenizer, f" {NAMED}") == Reply(tool_calls=(CALL,))
    assert parsed(tokenizer, other) == Reply(other)


@pytest.mark.parametrize(("text", "value"), [("12", "12"), ("None", None), ('"a"', '"a"')])
def test_the_schema_gives_an_xml_parameter_its_type(text, value):
    written = XML.replace(ARGUMENTS["city"], text)
    assert parsed(tokenizer_of("xml"), written).tool_calls[0].arguments["city"] == value


def history(*calls, **fields):
    """As OpenAI's client sends it, with the results in another order."""
    function = {"arguments": JSON, "name": "f"}
    listed = [{"id": each, "type": "function", "function": function} for each in calls]
    results = [{"role": "tool", "tool_call_id": each, "content": each} for each in calls[::-1]]
    said = {"role": "assistant", "content": None, "tool_calls": listed} | fields
    return [{"role": "user", "content": "Hi"}, said, *results]


def shown(family, chat):
    tokenizer = tokenizer_of(family, message=WHOLE)
    text = tokenizer.decode(tokenizer.encode_chat(chat), skip_special_tokens=False)
    return [json.loads(each) for each in re.findall(r"<\|turn\|>(.*?)<\|done\|>", text)]


@pytest.mark.parametrize("kind", ["special", "token"])
def test_a_template_that_prints_only_content_gets_the_calls_there(kind):
    tokenizer, chat = tokenizer_of("json", kind), history("a")
    chat[1]["tool_calls"][0]["function"]["arguments"] = '{"x": "<|done|>"}'
    ids = tokenizer.encode_chat(chat)
    call = '<tool_call>\n{"name": "f", "arguments": {"x": "<|done|>"}}\n</tool_call>'
    assert call in tokenizer.decode(ids, skip_special_tokens=False)
    assert (ids.count(tokenizer.eos_id), ids.count(tokenizer.vocabulary["<tool_call>"])) == (3, 1)


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("content", [None, "<think>Hm.</think>"])
def test_calls_in_the_content_follow_one_block_of_reasoning(thinks, content):
    empty = "<think>\n\n</think>\n"
    own = f"{{{{ {empty!r} if m.role == 'assistant' and not enable_thinking }}}}"
    tokenizer = tokenizer_of("json", "token", "{{ m.role }}:" + own + "{{ m.content }}")
    ids = tokenizer.encode_chat(history("a", content=content), {"enable_thinking": thinks})
    wanted = f"{empty * (not thinks)}{content}\n" if content else empty
    assert f"assistant:{wanted}<tool_call>" in tokenizer.decode(ids, skip_special_tokens=False)


def test_histories_take_the_form_that_each_template_needs():
    _, said, second, first = shown("mistral", history("call_1", "call_2"))
    ids = [call["id"] for call in said["tool_calls"]]
    assert ids == [first["tool_call_id"], second["tool_call_id"]] and len(set(ids)) == 2
    assert {len(each) for each in ids} == {9}
    assert [*said["tool_calls"][0]["function"].items()] == [("name", "f"), ("arguments", ARGUMENTS)]
    for family in ("llama", "harmony"):
        _, *turns = shown(family, history("a", "b", content="OK", reasoning_content="Hm."))
        assert [[call["id"] for call in x["tool_calls"]] for x in turns[::2]] == [["a"], ["b"]]
        assert [result["content"] for result in turns[1::2]] == ["a", "b"]
    assert (turns[0]["content"], turns[0]["thinking"]) == ("", "Hm.\n\nOK")


def test_a_result_keeps_its_reply_and_one_without_has_only_words():
    fields = "a", [1], [2], [0.0], "eos", 0, True, Stats(1, 0, [False], [], [])
    plain, result = Result(*fields), Result(*fields, _reply=Reply("", "Hm.", (CALL,)))
    assert plain.reply == Reply("a") and "reply" not in plain.to_dict()
    assert pickle.loads(pickle.dumps(result)).reply == result.reply
    message = json.loads(json.dumps(result.to_dict()))["reply"]
    assert (message["content"], message["reasoning_content"]) == (None, "Hm.")
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == ARGUMENTS
