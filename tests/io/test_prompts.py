import gzip
import io
import json
import sys
import tracemalloc

import pytest

from specdec.errors import SpecdecError
from specdec.io.files import read_json
from specdec.io.prompts import PromptRecord, read_documents, read_prompts
from specdec.methods.config_files import read_config
from specdec.training import Pair, read_pairs

PROMPTS = ["Café, or tea; why?", 'Say "hi"']
CLEAN = {
    "a.txt": 'Café, or tea; why? \nSay "hi"\n',
    "a.jsonl": "".join(json.dumps({"prompt": p}, ensure_ascii=False) + "\n" for p in PROMPTS),
    "a.json": json.dumps([{"Question": p} for p in PROMPTS], indent=1),
    "strings.json": json.dumps(PROMPTS),
    "wrapped.json": json.dumps({"name": "x", "data": [{"turns": [p]} for p in PROMPTS]}, indent=1),
    "a.csv": 'id,prompt\n1,"Café, or tea; why?"\n2,"Say ""hi"""\n',
    "titled.csv": 'My prompts;\n\nID; PROMPT\n1; "Café, or tea; why?"\n;\n2; Say "hi"\n',
    "column.csv": 'prompt\nCafé, or tea; why?\n"Say ""hi"""\n',
    "a.tsv": 'prompt\tnote\nCafé, or tea; why?\t\nSay "hi"\tx\n',
}
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "bare utf16": lambda text: text.encode("utf-16-be"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def summary(records):
    return [(record.id, record.first_prompt()) for record in records]


@pytest.mark.parametrize("name", CLEAN)
def test_every_way_of_saving_gives_the_same_prompts(name, write, monkeypatch):
    expected = list(zip("12", PROMPTS, strict=True))
    for way, save in SAVED.items():
        content = save(CLEAN[name])
        assert summary(read_prompts(write(name, content))) == expected, way
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert summary(read_prompts("-")) == expected, way


@pytest.mark.parametrize(
    "lines",
    [
        ["[INST] Hello [/INST]", "{name} is here"],
        ["Define these words: answer, question, reply", "One, two, three"],
        ["Why?", "question", "  indented"],
        ["Why?", "Synonyms, question, answer", "One, two, three"],
        ['{"a": 1} convert this', '["a", "b"] too'],
    ],
)
def test_text_that_resembles_another_format_stays_text(lines, write):
    assert [r.turns[0] for r in read_prompts(write("a", "\n".join(lines)))] == lines


@pytest.mark.parametrize(
    "first",
    ["question", "question,answer", "id, prompt", '{"a": 1}', '["a", "b"]', '{"prompt": "mend me'],
)
def test_a_text_file_is_text_whatever_its_first_line(first, write):
    path = write("a.txt", f"{first}\nOne,two\n")
    assert summary(read_prompts(path)) == [("1", first), ("2", "One,two")]


def test_unmistakable_records_are_read_under_the_name_of_a_text_file(write):
    for name in "a.jsonl", "a.tsv":
        assert [r.turns[0] for r in read_prompts(write("a.txt", CLEAN[name]))] == PROMPTS
    path = write("a.txt", CLEAN["a.csv"])
    assert [r.turns[0] for r in read_prompts(path, field="prompt")] == PROMPTS


@pytest.mark.parametrize(
    "text",
    [
        "BMW or Škoda?",
        "Ã© is how é looks when misread",
        "+AGE- ~{x~} \x1b$B",
        '<meta charset="windows-1252"> é',
        "a" * 2**20 + "é",
        '<meta charset="windows-1252">' + "a" * 2**20 + "é",
        "\x1b[32m" + "hello the " * 2**17 + "é",
        "a" + "é" * 2**20,
        "a" * (2**20 - 1) + "é",
        "a" * (2**20 - 3) + "😀",
    ],
    ids=range(10),
)
@pytest.mark.filterwarnings("error")
def test_valid_utf8_is_never_misread(text, write):
    assert summary(read_prompts(write("a.txt", text))) == [("1", text)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_every_reader_decodes_alike(encoding, write):
    text = "¿Qué año? It’s 20°C, Größe: €5"
    record = json.dumps({"prompt": text, "answer": text}, ensure_ascii=False)
    path = write("a.json", record.encode(encoding))
    assert summary(read_prompts(path)) == [("1", text)]
    assert list(read_documents(path, field="answer")) == [text]
    assert read_pairs(path) == [Pair(text, text)]
    assert read_json(path)["prompt"] == read_config(path, Pair)["prompt"] == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("바다에 대한 시를 써 주세요", "euc-kr"),
        ("请写一首关于大海的诗", "gbk"),
        ("Напиши стихотворение о море и объясни, почему небо голубое.", "cp1251"),
        ("Напиши стихотворение о море и объясни, почему небо голубое.", "koi8-r"),
        ("Άρα γράψε ένα ποίημα για τη θάλασσα και εξήγησε γιατί είναι μπλε.", "iso8859-7"),
        ("今日は天気がいいので、散歩に行きましょう。C:\\temp", "cp932"),
        ("今日は天気がいいので、散歩に行きましょう。", "euc-jp"),
    ],
)
def test_legacy_encodings_read_right_with_a_warning(text, encoding, write):
    for content in text.encode(encoding), gzip.compress(text.encode(encoding)):
        with pytest.warns(UserWarning, match="not UTF-8"):
            assert summary(read_prompts(write("a.txt", content))) == [("1", text)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("It’s a “test” – isn’t it?", "cp1252"),
        ("Is the capital of Poland Łódź?", "cp1250"),
        ("Привет", "cp1251"),
        ("Καλημέρα", "cp1253"),
        ("Bugün hava nasıl?", "cp1254"),
        ("مرحبا", "cp1256"),
    ],
)
def test_a_doubtful_encoding_must_be_named(text, encoding, write):
    path = write("a.csv", f"prompt,answer\n{text},{text}\n".encode(encoding))
    readers = [
        (lambda **named: summary(read_prompts(path, **named)), [("1", text)]),
        (lambda **named: list(read_documents(path, field="answer", **named)), [text]),
        (lambda **named: read_pairs(path, **named), [Pair(text, text)]),
    ]
    for read, expected in readers:
        with pytest.raises(SpecdecError, match=r"not valid UTF-8.*`encoding` option"):
            read()
        assert read(encoding=encoding) == expected
    with pytest.raises(SpecdecError, match="Save it as UTF-8"):
        read_json(path)


def test_a_bad_byte_garbles_nothing_and_has_its_line(write):
    with pytest.raises(SpecdecError, match="not valid UTF-8"):
        list(read_prompts(write("a.txt", "It’s “so”\n".encode() * 200 + b"caf\xe9 x\n")))
    with pytest.raises(SpecdecError, match=r"line 1101: .*not valid UTF-8"):
        list(read_prompts(write("a.txt", (b"a" * 1000 + b"\n") * 1100 + b"caf\xe9 x\n")))
    with pytest.raises(SpecdecError, match="encoding must be one of Python's"):
        list(read_prompts(write("a.txt", "a"), encoding="russian"))


def pipe_in(monkeypatch, chunks):
    class Pipe(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            return io.BytesIO(chunks.pop(0)).readinto(buffer)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Pipe())))


@pytest.mark.parametrize(
    ("header", "row"), [([], "%s\n"), ([], '{"prompt": "%s"}\n'), ([b"id,prompt\n"], "1,%s\n")]
)
def test_a_piped_record_is_given_before_more_is_read(header, row, monkeypatch):
    pipe_in(monkeypatch, chunks := list(header))
    records = read_prompts("-")
    for text in "One", "Café":
        chunks.append((row % text).encode())
        assert next(records).turns == (text,)


def test_a_slow_writer_is_not_misread(monkeypatch):
    pipe_in(monkeypatch, [*CLEAN["a.json"].encode().splitlines(keepends=True), b""])
    assert [record.turns[0] for record in read_prompts("-")] == PROMPTS
    pipe_in(monkeypatch, [b"My prompts\n", b"id,prompt\n", b"1,a\n", b""])
    with pytest.raises(SpecdecError, match="line 2: a table's header came after"):
        list(read_prompts("-"))


def test_a_terminal_needs_one_end_of_file(monkeypatch):
    pipe_in(monkeypatch, [b"One\n", "Café\n".encode(), b""])
    assert summary(read_prompts("-")) == [("1", "One"), ("2", "Café")]


def test_turns_ids_categories_and_lines(write):
    rows = [
        {"id": "x", "question_id": 0, "category": "maths", "turns": ["a", "b"]},
        {"task_id": "T/1", "prompt": "def f():\n", "question": None},
    ]
    assert list(read_prompts(write("a.jsonl", "\n\n".join(map(json.dumps, rows))))) == [
        PromptRecord(("a", "b"), None, "0", "maths", 1),
        PromptRecord(("def f():\n",), None, "T/1", None, 3),
    ]
    assert [r.line for r in read_prompts(write("a.json", CLEAN["a.json"]))] == [2, 5]
    lists = write("a.jsonl", '["a", "b"]\n["c"]\n')
    assert [r.turns for r in read_prompts(lists)] == [("a", "b"), ("c",)]
    table = write("a.csv", "Question ID,turns\n7,\"two\r\nlines\"\n8,\"['a', 'b']\"\n")
    assert [(r.id, r.turns, r.line) for r in read_prompts(table)] == [
        ("7", ("two\nlines",), 2),
        ("8", ("a", "b"), 4),
    ]


def test_a_conversation_loses_its_final_answer(write):
    messages = [
        {"Role": "System", "Content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "Hello"},
    ]
    (record,) = read_prompts(write("a.jsonl", json.dumps({"messages": messages})))
    assert record.turns == ("Hi",)
    assert record.first_prompt() == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
    ]


def test_a_named_field_wins_and_must_exist(write):
    for path in write("a.jsonl", '{"prompt": "a", "Body": "b"}'), write("a", "prompt,Body\na,b"):
        assert summary(read_prompts(path, field="body")) == [("1", "b")]
        with pytest.raises(SpecdecError, match=r"line 1: .*'text'"):
            list(read_prompts(path, field="text"))


BROKEN = [
    ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b', "line 2: invalid JSON"),
    ("a.jsonl", '{"prompt": "a", "question": "b"}', "line 1: .*'prompt' and 'question'"),
    ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "two fields are called 'prompt'"),
    ("a.jsonl", '{"body": "a"}', r"only \['body'\]"),
    ("a.jsonl", '{"prompt": 3}', "a prompt is 3"),
    ("a.jsonl", '{"turns": ["a", ""]}', "a prompt is empty"),
    ("a.jsonl", '{"prompt": "\\ud83d"}', "half of a character"),
    ("a.jsonl", '{"messages": [{"role": "user"}]}', "message 1 is malformed"),
    ("a.jsonl", '{"messages": [{"role": "system", "content": "a"}]}', "role 'user'"),
    ("a.json", '[\n"a",\n"b"\n"c"]', "line 4: invalid JSON"),
    ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"', "line 3: invalid JSON"),
    ("a.json", "[" * 5000, "nested too deeply"),
    ("a.json", "[]", "no prompts"),
    ("a.csv", "id,prompt\n1,a\n2,b, c\n", "line 3: the row has 3 cells"),
    ("a.csv", "id,category,prompt,answer\n1,Why?,So\n", "line 2: the row has 3 cells and the h"),
    ("a.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: invalid CSV"),
    ("a.csv", "id,prompt\n1,\n", "line 2: 'prompt' is empty"),
    ("a.csv", "a,b\n1,2\n", "no header"),
    ("a.txt", " \n", "no prompts"),
    ("a.txt", "é\n".encode() + b"\xe9", "not valid UTF-8"),
    ("a.txt", bytes(range(256)), "binary data"),
    ("a.xlsx", b"PK\x03\x04", "Office file"),
    ("a.txt.gz", gzip.compress(b"abc\n" * 999)[:-9], "gzip data is damaged"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[b[2] for b in BROKEN])
def test_broken_files_are_explained(name, content, message, write):
    with pytest.raises(SpecdecError, match=message):
        list(read_prompts(write(name, content)))


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in tmp_path / "missing.txt", tmp_path:
        with pytest.raises(SpecdecError, match="cannot read it"):
            list(read_prompts(path))


@pytest.mark.parametrize("start", ["", '["', 'id,prompt\n1,"'])
def test_an_endless_record_is_refused(start, write):
    with pytest.raises(SpecdecError, match="over 16,777,216 characters"):
        list(read_prompts(write("a", start + "a" * (2**24 + 2**17))))


@pytest.mark.parametrize(
    ("start", "row", "end"),
    [
        ("", "%s\n", ""),
        ("", '{"prompt": "%s"}\n', ""),
        ("[", '"%s",', '"a"]'),
        ("prompt\n", "%s\n", ""),
    ],
)
def test_memory_does_not_follow_the_file(start, row, end, write):
    path = write("a", start + row % ("a" * 10_000) * 1500 + end)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_prompts(path)) >= 1500
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:.*not UTF-8")
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Un café, s'il vous plaît.\nMerci.", "utf-16"),
        ("今日は天気がいいので、公園へ散歩に行きましょう。\n" * 4, "shift_jis"),
    ],
)
def test_a_text_file_is_one_document(text, encoding, write):
    path = write("a.md", text.replace("\n", "\r\n").encode(encoding))
    assert list(read_documents(path)) == [text]


def test_each_record_is_a_document(write):
    path = write("a.jsonl", '{"Text": "a", "turns": ["b", "c"]}\n{"text": "", "turns": ["d"]}')
    assert list(read_documents(path)) == ["a", ""]
    assert list(read_documents(path, field="turns")) == ["b\nc", "d"]
    with pytest.raises(SpecdecError, match="line 1: the record has no 'body'"):
        list(read_documents(path, field="body"))
