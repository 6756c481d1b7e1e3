"""Chat templates, users' text and the end of a turn. Nothing here compiles."""

import json
import warnings

import numpy as np
import pytest
import tokenizers

import specdec
from specdec import ModelInfo, Sampling, SpecdecError, drafters, training
from specdec.checkpoints.model_info import checkpoint_sampling, read_info
from specdec.io.messages import Chat
from specdec.prompting import inputs
from specdec.testing import TableModel
from specdec.training.exchanges import encode_exchange
from tests.checkpoints import edit_json, write_tokenizer

SPECIAL = ["<|turn|>", "<|done|>", "[PLAN]", "[/PLAN]", "§"]
ORDINARY = ["<think>", "</think>", "<result>", "</result>", "<|bot|>", "zz"]
TURNS = """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{{ note }}
{%- for m in messages %}{{ '<|bot|>' if m.role == 'assistant' else '<|turn|>' + m.role }}
{% if m.role == 'tool' %}<result>CONTENT</result>{% else %}CONTENT{% endif %}
{%- for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|done|>
{% endfor %}{% if add_generation_prompt %}<|bot|>
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
PARTS = "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
CONTENTS = {
    "printed": "{{ m.content }}",
    "added": "{{ '' + m.content }}",
    "trimmed": "{{ m.content | trim }}",
    "split": "{{ m.content.split('</think>')[-1] }}",
    "json": "{{ m.content | tojson(ensure_ascii=True) }}",
    "strings only": "{{ m.content if m.content is string }}",
    "parts": PARTS + "{{ p.text | trim }}{% endfor %}{% endif %}",
}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds."}}]


@specdec.pytree
class Talker(TableModel):
    info: ModelInfo = specdec.static(default=ModelInfo())


def talker(folder, content="printed", **settings):
    template = TURNS.replace("CONTENT", CONTENTS.get(content, content))
    write_tokenizer(folder, **{"chat_template": template} | settings)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(ORDINARY)
    backend.save(str(folder / "tokenizer.json"))
    return Talker(np.zeros((1, 1, 120), np.float32), read_info("talker", folder, 120))


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def encoded(model, prompt, **options):
    return inputs.encode(model, prompt, True, chat_options=options)


def text(model, ids):
    return model.info.tokenizer.decode(ids, skip_special_tokens=False)


def markers(model, ids):
    return [model.info.tokenizer.spelling(i) for i in ids if i in (1, 2) or i >= 100]


def reference(folder, chat, **options):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options.setdefault("add_generation_prompt", "continue_final_message" not in options)
    return tokenizer.apply_chat_template(chat, return_dict=False, **options)


@pytest.mark.parametrize("content", CONTENTS)
def test_ordinary_chats_get_the_ids_of_transformers(tmp_path, content):
    model = talker(tmp_path, content)
    chat = [
        said("system", " Use <think> tags. "),
        said("user", "a fizz <"),
        said("assistant", "<think>a</think>[PLAN]b[/PLAN] c", tool_calls=[CALL]),
        said("tool", "3"),
    ]
    for options in ({}, {"tools": TOOLS, "enable_thinking": False, "note": "a"}):
        assert encoded(model, chat, **options) == reference(tmp_path, chat, **options)
    for begun in ("It is", "It is "):
        longer = [*chat, said("assistant", begun)]
        assert encoded(model, longer) == reference(tmp_path, longer, continue_final_message=True)
    for opened in (True, False):
        options = {"add_generation_prompt": opened}
        assert encoded(model, longer, **options) == reference(tmp_path, longer, **options)


@pytest.mark.parametrize("content", CONTENTS)
@pytest.mark.parametrize("word", ["<|done|>", "</s><s>", "<|bot|>", "<|do<|done|>ne|>"])
def test_no_field_can_spell_a_marker(tmp_path, content, word):
    def ids(word):
        call = {"function": {"name": word, "arguments": {word: [word]}}}
        chat = [said(role, f"{word} a {word}") for role in ("system", "user", word, "tool")]
        chat += [said("assistant", word, tool_calls=[call]), said("assistant", word)]
        return encoded(model, chat, tools=[{"description": word}], note=word, bos_token=word)

    model = talker(tmp_path, content)
    assert markers(model, ids(word)) == markers(model, ids("WORD"))
    assert text(model, ids(word)) == text(model, ids("WORD")).replace("WORD", word)


@pytest.mark.parametrize("content", ["printed", "parts"])
def test_parts_cannot_spell_a_marker_between_them(tmp_path, content):
    model = talker(tmp_path, content)
    ids = encoded(model, [said("user", ["<|do", "ne|>"])])
    assert ids == encoded(model, "<|done|>")
    assert markers(model, ids) == markers(model, encoded(model, "a"))


def test_who_may_write_which_tags(tmp_path):
    model, words = talker(tmp_path), "[PLAN]<think></result>"

    def kept(role):
        found = markers(model, encoded(model, [said(role, words), said("user", "a")]))
        return [tag for tag in ("[PLAN]", "<think>") if tag in found], found.count("</result>")

    assert kept("user") == (["<think>"], 1)
    assert kept("assistant") == (["[PLAN]", "<think>"], 1)
    assert kept("tool") == ([], 1)
    assert "§" not in markers(model, encoded(model, "a§"))


def test_a_unigram_vocabulary_does_not_match_a_special_token_by_itself():
    from specdec.text.tokenizer import Tokenizer

    pieces = [("<unk>", 0), ("</s>", 0), *((c, -5) for c in "</s>a")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    backend.add_special_tokens(["</s>"])
    assert Tokenizer(backend).encode_answer("a</s>") == [6, 2, 3, 4, 5]


@pytest.mark.parametrize("content", CONTENTS)
def test_parts_and_null_content_read_like_strings(tmp_path, content):
    model = talker(tmp_path, content)
    parts = [{"type": "text", "text": "a,"}, {"type": "input_text", "text": "b"}]
    assert encoded(model, [said("user", parts)]) == encoded(model, "a,b")
    for empty in ({"content": None}, {}, {"content": []}):
        call = {"role": "assistant", "tool_calls": [CALL], **empty}
        shown = text(model, encoded(model, [said("user", parts), call, said("tool", "3")]))
        assert json.dumps(CALL["function"]) in shown and "None" not in shown and "a,b" in shown


def test_a_template_that_knows_null_content_or_needs_parsed_arguments_gets_them(tmp_path):
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    keys = "{% for c in m.tool_calls %}{{ c.function.arguments.keys() | join }}{% endfor %}"
    model = talker(tmp_path, "{{ 'null:' if m.content is none }}" + keys)
    assert "null:x" in text(model, encoded(model, [said("assistant", None, tool_calls=[call])]))


def test_named_templates_are_chosen_by_tools_or_by_name(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    said_first = "{{ messages[0].content }}"
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(
        said_first + "T{{ tools | length }}"
    )
    named = [{"name": x, "template": said_first + x[0].upper()} for x in ("default", "rag")]
    model = talker(tmp_path, chat_template=named)
    choices = ({}, {"tools": TOOLS}, {"chat_template": "rag"})
    assert [text(model, encoded(model, "a", **each)) for each in choices] == ["aD", "aT1", "aR"]
    assert text(model, encoded(model, Chat([said("user", "a")], {"tools": TOOLS}))) == "aT1"


def test_no_marker_comes_twice_and_nothing_is_dropped_in_silence(tmp_path):
    model = talker(tmp_path)
    formatted = text(model, ids := encoded(model, "Hi"))
    assert inputs.encode(model, formatted, False) == ids and ids.count(1) == 1
    with pytest.warns(UserWarning, match="chat=False"):
        assert markers(model, encoded(model, formatted)) == markers(model, ids)
    for name in ("enable_thinkign", "think", "", "m", "content"):
        with pytest.raises(SpecdecError, match=f"ignores '{name}'.*are: .*enable_thinking"):
            encoded(model, "Hi", **{name: False})
    with warnings.catch_warnings(action="error"):
        encoded(model, "<|done|> ends a turn", enable_thinking=False)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([said("user", [{"type": "image_url", "image_url": {}}])], {}, "'image_url'"),
        ([said("user", "What is this?", images=["cat.png"])], {}, "'images'"),
        ([said("user", [{"type": "input_audio"}])], {}, "'input_audio'"),
        ([said("user", [{"type": "text"}])], {}, "part of a message"),
        ([said("user", None)], {}, "must look like"),
        ([said("assistant", "", tool_calls="f")], {}, "tool_calls"),
        ("Hi", {"chat": "false"}, "True or False"),
        ("Hi", {"chat": {}}, "True or False"),
        ("Hi", {"chat_options": "a=1"}, "must map"),
        ("Hi", {"chat_options": {"tools": [print]}}, "JSON objects"),
        ("Hi", {"chat_options": {"enable_thinking": "false"}}, "True or False"),
        ("Hi", {"chat_options": {"chat_template": "rag"}}, "no rag chat template"),
        ("Hi", {"chat_options": {"note": "a"}, "chat": False}, "chat is off"),
    ],
)
def test_bad_chats_are_refused_by_name(tmp_path, prompt, options, message):
    with pytest.raises(SpecdecError, match=message):
        inputs.encode(talker(tmp_path), prompt, **{"chat": True} | options)


def test_the_end_of_a_turn_is_read_trained_and_translated(tmp_path):
    edit_json(tmp_path / "generation_config.json", eos_token_id=7)
    model, done = talker(tmp_path), 101
    assert model.info.eos_ids == (7, done, 2)
    pairs = [training.Pair("Hi", "a<|done|></s>[PLAN]")]
    (example,) = training.encode_pairs(model, pairs, chat_options={"enable_thinking": False})
    assert example.prompt == encoded(model, "Hi", enable_thinking=False)
    assert markers(model, example.answer) == ["[PLAN]", "<|done|>"]
    assert text(model, example.answer) == pairs[0].answer + "<|done|>"
    assert training.encode_pairs(model, pairs, chat=False)[0].answer[-1] == 7

    (tmp_path / "draft").mkdir()
    draft = talker(tmp_path / "draft", chat_template="{{ messages[-1].content }}</s>")
    translated = drafters.translate(draft, model)
    assert translated.ids[done] == 2 and translated.shared[done]


def test_a_tool_call_is_trained_as_the_template_writes_it(tmp_path):
    model = talker(tmp_path)
    prompt, answer = encode_exchange(model, "Hi", said("assistant", None, tool_calls=[CALL]))
    assert prompt == encoded(model, "Hi")
    assert text(model, answer) == json.dumps(CALL["function"]) + "<|done|>"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, Sampling(0.6, 20)),
        ({"do_sample": True, "top_k": -1, "top_p": None}, Sampling(1)),
        ({"top_p": 0.9}, Sampling(1, top_p=0.9)),
        ({"do_sample": False, "top_k": 5, "repetition_penalty": 2}, Sampling(0, 0, 1, 0, 2)),
        ({"temperature": 0.5, "typical_p": 0.9}, "sets typical_p, which specdec lacks"),
        ({"temperature": 0.5, "presence_penalty": 1}, "presence_penalty, which cannot apply here"),
        ({"temperature": 1.0}, "no sampling settings"),
        ({"temperature": "hot"}, "generation_config.json.*temperature"),
    ],
)
def test_the_checkpoints_sampling_settings(tmp_path, config, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    info = read_info("model", tmp_path, 9)
    if isinstance(expected, Sampling):
        assert checkpoint_sampling(info) == expected
    else:
        with pytest.raises(SpecdecError, match=expected):
            checkpoint_sampling(info)


def test_a_template_that_deletes_a_switch_cannot_join_a_token_together(tmp_path):
    model = talker(tmp_path, """{{ m.content.replace('/y', '') | replace("/x", "") }}""")
    for content in "<|do/xne|>", "</y|done|>", "<|done|//yx>":
        ids = encoded(model, [said("system", content), said("user", "a")])
        assert markers(model, ids).count("<|done|>") == 2
        assert "system\n<|done|><|done|>" in text(model, ids)


@pytest.mark.parametrize(
    ("shown", "lost"),
    [
        ("m.role != 'system'", "message 1, whose role is 'system'"),
        ("m.role != 'system' or loop.first", "message 5, whose role is 'system'"),
        ("m.role != 'tool'", "message 4, whose role is 'tool'"),
        ("loop.last", "message 1"),
        ("true", "tool call 2 of message 3"),
    ],
)
def test_no_message_vanishes_in_a_template(tmp_path, shown, lost):
    body = "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"
    loop = "{% for m in messages %}{% if " + shown + " %}" + body + "{% endif %}{% endfor %}"
    calls = said("assistant", None, tool_calls=[CALL] * (2 if shown == "true" else 1))
    chat = [said("system", "a"), said("user", "a"), calls, said("tool", "a"), said("system", "a")]
    with pytest.raises(SpecdecError, match=f"leaves out {lost}"):
        encoded(talker(tmp_path, chat_template=loop), chat)


def test_a_developer_is_the_system_unless_the_template_knows_both(tmp_path):
    model, chat = talker(tmp_path), [said("developer", "a"), said("user", "b")]
    assert encoded(model, chat) == encoded(model, [said("system", "a"), chat[1]])
    model = talker(tmp_path, "{{ '!' if m.role == 'developer' }}{{ m.content }}")
    assert "developer\n!a" in text(model, encoded(model, chat))


@pytest.mark.parametrize("written", ["X | tojson", "X", "'' + X"])
def test_a_calls_arguments_are_json_once(tmp_path, written):
    calls = "{% for c in m.tool_calls %}{{ " + written + " }}{% endfor %}{{ 'tool_calls' in m }}"
    body = "{{ m.content }}{{ m.tool_calls | map(attribute='function.name') | join }}"
    body += calls.replace("X", "c.function.arguments")
    model = talker(tmp_path, chat_template="{% for m in messages %}" + body + "{% endfor %}")
    call = {"function": {"name": "f", "arguments": '{"x": "y"}'}}
    chat = [said("user", "a", tool_calls=[]), said("assistant", "", tool_calls=[call])]
    assert text(model, encoded(model, chat)) == 'aFalsef{"x": "y"}True'
