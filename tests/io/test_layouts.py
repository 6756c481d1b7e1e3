"""The layouts of data sets and request files, as prompts and as training data."""

import csv
import json
import sys

import pytest

import specdec
from specdec.analysis import Workload
from specdec.errors import SpecdecError
from specdec.io.prompts import read_documents, read_prompts
from specdec.prompting import inputs
from specdec.text.conversation import next_turn
from specdec.training import Pair, encode_pairs, read_pairs
from tests.checkpoints import write_checkpoint, write_tokenizer

pytestmark = pytest.mark.filterwarnings("error")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, ASKED, ANSWERED = (
    said("system", "Be brief."),
    said("user", "Rain?"),
    said("assistant", "No"),
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CITY, SKY = {"city": "Oslo"}, '{"sky": "clear"}'
CALL = {"name": "weather", "arguments": CITY}
SENT = {"name": "weather", "arguments": json.dumps(CITY)}
CALLED = said("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
CHAT = [SYSTEM, ASKED, CALLED, said("tool", SKY)]

WITH_TOOLS = {
    "messages": {"messages": [*CHAT, ANSWERED], "tools": [TOOL]},
    "sharegpt": {
        "system": "Be brief.",
        "conversations": [
            {"from": "human", "value": "Rain?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": SKY},
            {"from": "gpt", "value": "No"},
        ],
        "tools": json.dumps([FUNCTION]),
    },
    "chat completions": {
        "custom_id": "1",
        "body": {
            "messages": [
                said("developer", "Be brief."),
                said("user", [{"type": "text", "text": "Rain?"}], tool_calls=None),
                said("assistant", None, tool_calls=[{"type": "function", "function": SENT}]),
                said("tool", SKY),
                ANSWERED,
            ],
            "tools": [TOOL],
        },
    },
    "responses": {
        "body": {
            "instructions": "Be brief.",
            "input": [
                said("user", [{"type": "input_text", "text": "Rain?"}]),
                {"type": "function_call", **SENT},
                {"type": "function_call_output", "output": SKY},
                ANSWERED,
            ],
            "tools": [{"type": "function", **FUNCTION}],
        }
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            ASKED,
            said("assistant", [{"type": "tool_use", "name": "weather", "input": CITY}]),
            said("user", [{"type": "tool_result", "content": SKY}]),
            ANSWERED,
        ],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
    },
    "gemini": {
        "request": {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": [
                {"parts": [{"text": "Rain?"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": CITY}}]},
                {"role": "user", "parts": [{"functionResponse": {"response": json.loads(SKY)}}]},
                {"role": "model", "parts": [{"text": "No"}]},
            ],
            "tools": [{"functionDeclarations": [FUNCTION]}],
        }
    },
}


@pytest.fixture
def write(tmp_path):
    def write(*rows, suffix=".jsonl"):
        path = tmp_path / f"a{suffix}"
        if suffix == ".parquet":
            arrow = pytest.importorskip("pyarrow")
            pytest.importorskip("pyarrow.parquet").write_table(
                arrow.Table.from_pylist([*rows]), path
            )
        elif suffix == ".csv":
            cells = ([v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in rows)
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *cells])
        else:
            lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
            path.write_text(f"[{','.join(lines)}]" if suffix == ".json" else "\n".join(lines))
        return path

    return write


def prompts(path, **options):
    return [record.first_prompt() for record in read_prompts(path, **options)]


@pytest.mark.parametrize(
    ("layout", "suffix"),
    [
        *((layout, ".jsonl") for layout in WITH_TOOLS),
        *((layout, end) for layout in ("messages", "sharegpt") for end in (".csv", ".parquet")),
        ("gemini", ".parquet"),
        ("anthropic", ".json"),
    ],
)
def test_every_layout_gives_the_same_chat_and_a_pair_for_each_answer(layout, suffix, write):
    path = write(WITH_TOOLS[layout], suffix=suffix)
    (prompt,), pairs = prompts(path), read_pairs(path)
    assert prompt == CHAT
    assert [(pair.prompt, pair.answer) for pair in pairs] == [(CHAT[:2], CALLED), (CHAT, "No")]
    for chat in prompt, *(pair.prompt for pair in pairs):
        assert chat.options == {"tools": [TOOL]}


def test_a_records_tools_reach_the_chat_template(write, tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_tokenizer(write_checkpoint(folder))
    (folder / "chat_template.jinja").write_text(
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
        "{% for message in messages %}{{ message.content }}{% endfor %}"
    )
    model = specdec.load(folder)
    path = write({"messages": [said("user", "a"), said("assistant", "b")], "tools": [TOOL]})
    (question,), (example,) = Workload(path), encode_pairs(model, read_pairs(path))
    expected = model.info.tokenizer.encode("weathera", special_tokens=False)
    assert example.prompt == expected
    for prompt in question.prompt, *prompts(path):
        assert inputs.encode(model, prompt, True) == expected
    assert next_turn(model.info, question.prompt, "b", "c", True).options == {"tools": [TOOL]}


@pytest.mark.parametrize("suffix", [".json", ".csv", ".parquet"])
def test_alpaca_may_have_empty_inputs(suffix, write):
    rows = [{"instruction": "Add", "input": text, "output": "2"} for text in ("", "1+1")]
    path = write(*rows, suffix=suffix)
    assert prompts(path) == ["Add", "Add\n1+1"]
    assert read_pairs(path) == [Pair("Add", "2"), Pair("Add\n1+1", "2")]
    pairs = read_pairs(path, prompt="{instruction}: {input}", answer="{output}")
    assert [pair.prompt for pair in pairs] == ["Add: ", "Add: 1+1"]
    with pytest.raises(SpecdecError, match="'inptu' is missing"):
        read_pairs(path, prompt="{instruction} {inptu}")
    with pytest.raises(SpecdecError, match="'input' is missing or empty"):
        read_pairs(path, prompt="Q: {input}")


def test_which_turns_are_trained_on(write):
    again, skipped = said("user", "Snow?"), said("assistant", "Hm", weight=0)
    exchanges = [([ASKED], "No"), ([ASKED, ANSWERED, again], "No")]
    for row, expected in [
        ({"prompt": "Rain?", "messages": [ASKED, ANSWERED, again, ANSWERED, again]}, exchanges),
        ({"instruction": "Snow?", "output": "No", "history": [["Rain?", "No"]]}, exchanges),
        ({"prompt": [ASKED, ANSWERED, again], "completion": [ANSWERED]}, exchanges[1:]),
        ([ASKED, skipped, again, ANSWERED], [([ASKED, skipped, again], "No")]),
        ({"messages": [ANSWERED, ASKED, ANSWERED]}, [([ANSWERED, ASKED], "No")]),
        ({"system": "Be brief.", "question": "Rain?", "response": "No"}, [(CHAT[:2], "No")]),
        ({"prompt": "Rain?", "question": "other", "answer": "No"}, [("Rain?", "No")]),
    ]:
        found = read_pairs(write(row, row))
        assert [(pair.prompt, pair.answer) for pair in found] == expected * 2
    with pytest.warns(UserWarning, match="line 1: a chat with no answer"):
        assert len(read_pairs(write({"messages": [ASKED]}, {"messages": [ASKED, ANSWERED]}))) == 1


def test_what_is_left_out_gets_a_warning(write):
    chats = [[], [{"from": "gpt", "value": "Hm"}], [ASKED, ANSWERED]]
    path = write(*({"conversations": chat} for chat in chats))
    with pytest.warns(UserWarning, match="line 1: .*left out"):
        assert prompts(path) == [[ASKED]]
    with pytest.warns(UserWarning, match="line 1: .*left out"):
        assert read_pairs(path) == [Pair([ASKED], "No")]
    for tools in "hammer, saw", [{"type": "web_search"}]:
        with pytest.warns(UserWarning, match="a tool that is not a JSON function"):
            assert prompts(write({"prompt": "a", "tools": tools})) == ["a"]


def test_a_named_text_field_is_the_whole_prompt(write):
    assert prompts(write({"prompt": "a", "system": "Linux"}), field="prompt") == ["a"]


def test_a_misspelt_role_gets_a_warning(write):
    path = write({"messages": [ASKED, said("asistant", "No"), ASKED, ANSWERED]})
    for read in prompts, read_pairs:
        with pytest.warns(UserWarning, match="line 1: .*the role 'asistant'"):
            read(path)


def test_a_requests_settings_get_one_warning_and_its_prefill_stays(write):
    params = {"model": "m", "max_tokens": 9, "system": "Be brief.", "messages": [ASKED, ANSWERED]}
    path = write({"requests": [{"custom_id": name, "params": params} for name in "ab"]})
    with pytest.warns(UserWarning, match="max_tokens, model will not be used") as told:
        records = list(read_prompts(path))
    assert len(told) == 1 and [record.id for record in records] == ["a", "b"]
    assert records[0].first_prompt() == [SYSTEM, ASKED, ANSWERED]


def test_a_list_of_prompts_is_never_cut_short_in_silence(write):
    with pytest.warns(UserWarning, match="--nochat"):
        records = list(read_prompts(write({"custom_id": "x", "body": {"prompt": ["a", "b"]}})))
    assert [(record.id, record.turns) for record in records] == [("x/1", ("a",)), ("x/2", ("b",))]
    with pytest.warns(UserWarning, match="turns of one conversation"):
        (record,) = read_prompts(write({"prompt": ["a", "b", "c"]}))
    assert record.turns == ("a", "b", "c")


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_numbers_keep_their_digits(suffix, write):
    numbers = ["2.50", "10.0", "0.0000001", "6.02e23", "-0.10", "0.12345678901234567890", "7"]
    path = write(*(f'{{"prompt": "a", "answer": {n}}}' for n in numbers), suffix=suffix)
    assert [pair.answer for pair in read_pairs(path)] == numbers


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_templates_keep_braces_and_apply_formats(suffix, write):
    path = write({"prompt": "a", "x": 2.5, "n": 1234}, suffix=suffix)
    for template, text in {
        "{x:.2f} {x:.0%} {n:,} {n:06} {x:>5}": "2.50 250% 1,234 001234   2.5",
        "{prompt} in \\boxed{} or {{}}": "a in \\boxed{} or {}",
        "{prompt!r} {prompt:#^3}": "'a' #a#",
    }.items():
        assert read_pairs(path, answer=template) == [Pair("a", text)]
    for template, message in ("{}", "no name"), ("{prompt:.2f}", "does not fit its format"):
        with pytest.raises(SpecdecError, match=message):
            read_pairs(path, answer=template)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"contents": [{"parts": [{"inlineData": {}}]}]}, "message 1 holds something other"),
        ({"messages": [ASKED, said("assistant", None, tool_calls=[{}])]}, "message 2 has a tool"),
    ],
)
def test_what_a_chat_template_cannot_take_is_named(row, message, write):
    with pytest.raises(SpecdecError, match=f"line 1: .*{message}"):
        prompts(write(row))


def test_parquet_gives_documents_and_names_its_faults(write, monkeypatch):
    chat = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    path = write({"text": "c", "chat": chat, "prompt": None}, suffix=".parquet")
    assert [*read_documents(path), *read_documents(path, field="chat")] == ["c", "a\nb"]
    with pytest.raises(SpecdecError, match="row 1: 'prompt' is empty"):
        prompts(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SpecdecError, match="cannot read it as Parquet"):
        prompts(path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(SpecdecError, match=r"specdec\[parquet\]"):
        prompts(path)


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_speed_bench_is_read_as_published_or_prepared_but_for_its_placeholders(tmp_path, form):
    def read(*conversations):
        path = tmp_path / f"test.{form}"
        rows = [
            {"question_id": f"a{i}", "category": "math", "sub_category": None, "source": "here"}
            | {"src_id": "7", "difficulty": None, "multiturn": len(turns) > 1}
            | {"turns": turns}
            for i, turns in enumerate(conversations)
        ]
        if form == "parquet":
            parquet = pytest.importorskip("pyarrow.parquet")
            parquet.write_table(sys.modules["pyarrow"].Table.from_pylist(rows), path)
        else:
            for row in rows:
                row["messages"] = [said("user", turn) for turn in row.pop("turns")]
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return [(x.id, x.category, x.prompt, x.follow_ups) for x in Workload(path)]

    assert read(["One?"], ["Two?", "And?"]) == [
        ("a0", "math", "One?", []),
        ("a1", "math", "Two?", ["And?"]),
    ]
    placeholder = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE USING SPECDEC_BENCH"
    with pytest.raises(SpecdecError, match=r"(row|line) 2: this is SPEED-Bench's placeholder"):
        read(["One?"], ["Two?", placeholder])
