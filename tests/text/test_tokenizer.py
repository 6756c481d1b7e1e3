import numpy as np
import pytest
import tokenizers

from specdec.checkpoints.hub import find_checkpoint
from specdec.errors import SpecdecError
from specdec.text.tokenizer import Tokenizer
from tests.checkpoints import edit_json, write_tokenizer

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('No tools') }}{% endif %}
    {% if message.role == 'system' %}{{ message.content }}{% continue %}{% endif %}
    {% generation %}[{{ message.role }}] {{ message.content | tojson }}{% endgeneration %}
{{ eos_token }}
{% endfor %}
{% if tools is not none %}tools{% endif %}
{% if add_generation_prompt %}[{{ strftime_now('%Y') | length }}]{% endif %}"""
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is 12 < 345 & café {{ 1 + 1 }}?"},
]
TEXT = "a cat  sat\non a mat, 1234 times"


def tokenizer(folder, **settings):
    return Tokenizer.from_folder(write_tokenizer(folder, **settings))


def assert_matches_reference(folder):
    import transformers

    ours, theirs = Tokenizer.from_folder(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    assert ours.vocabulary == theirs.get_vocab()
    assert ours.has_chat_template == bool(theirs.chat_template)
    if ours.has_chat_template:
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
        assert ours.encode_chat(CHAT) == expected
    return ours


@pytest.mark.parametrize("place", ["inline", "list", "file"])
def test_chat_ids_match_transformers_with_one_bos(tmp_path, place):
    named = [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": TEMPLATE}]
    inline = {"inline": TEMPLATE, "list": named, "file": "overridden"}[place]
    eos = {"__type": "AddedToken", "content": "</s>"}
    write_tokenizer(tmp_path, chat_template=inline, eos_token=eos)
    if place == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE, newline="\r\n")
    ours = assert_matches_reference(tmp_path)
    assert ours.encode_chat(CHAT).count(1) == ours.encode(TEXT).count(1) == 1
    assert ours.encode(TEXT, special_tokens=False) == ours.encode(TEXT)[1:]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_tokenizers_match_transformers(name):
    ours = assert_matches_reference(find_checkpoint(name, None, vet=lambda folder: None))
    assert ours.encode("") == []
    assert ours.decode(ours.encode(TEXT + " 🙂")) == TEXT + " 🙂"


def test_tokens_declared_beside_the_tokenizer_are_added(tmp_path):
    added = {"100": {"content": "<extra>", "special": True}}
    write_tokenizer(tmp_path, added_tokens_decoder=added, pad_token="<pad>")
    assert assert_matches_reference(tmp_path).encode("<extra><pad>") == [1, 100, 101]


def test_special_tokens_may_come_from_their_own_file(tmp_path):
    edit_json(tmp_path / "special_tokens_map.json", bos_token={"content": "</s>"})
    ours = tokenizer(tmp_path, chat_template="{{ bos_token }}{{ messages[0].content }}")
    assert ours.encode_chat(CHAT[:1])[0] == 2


def test_stored_truncation_and_padding_are_switched_off(tmp_path):
    expected = tokenizer(tmp_path).encode(TEXT)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=200)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer.from_folder(tmp_path).encode(TEXT) == expected


def test_unknown_and_special_ids_decode_to_nothing(tmp_path):
    ours = tokenizer(tmp_path)
    ids = ours.encode("a cat")
    assert ours.decode(np.array([105, *ids[:2], 105, -1, 2**40, *ids[2:], 2])) == "a cat"


def test_a_longer_run_of_tokens_decodes_to_a_longer_text_with_its_spaces(tmp_path):
    ours = tokenizer(tmp_path)
    ids = ours.encode(TEXT)
    assert ours.decode(ids) == TEXT
    assert all(TEXT.startswith(ours.decode(ids[:end])) for end in range(len(ids)))


def test_the_fingerprint_sees_two_swapped_tokens(tmp_path):
    ours, path = tokenizer(tmp_path), tmp_path / "tokenizer.json"
    assert ours.fingerprint == tokenizer(tmp_path, chat_template=TEMPLATE).fingerprint
    assert ours.longest_token == len("<unk>")
    path.write_text(
        path.read_text().replace('"X"', "@@").replace('"Y"', '"X"').replace("@@", '"Y"')
    )
    assert Tokenizer.from_folder(tmp_path).fingerprint != ours.fingerprint


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (TEMPLATE, [{"role": "tool", "content": "4"}], "refused: No tools"),
        (TEMPLATE, [], "at least one message"),
        (TEMPLATE, [{"role": "user", "text": "Hi"}], "must look like"),
        (TEMPLATE, ["Hi"], "must look like"),
        (TEMPLATE, [{"role": "user", "content": "Hi \ud83d"}], r"lone surrogate, '\\ud83d'"),
        (None, CHAT, "no default chat template"),
        ([{"name": "rag", "template": "x"}], CHAT, r"only \['rag'\]"),
        ("{% for %}", CHAT, "TemplateSyntaxError"),
        ("{{ messages.__class__.__name__ }}", CHAT, "SecurityError"),
        ("{{ messages.pop() }}", CHAT, "SecurityError"),
    ],
)
def test_bad_chats_and_templates_are_refused(tmp_path, template, messages, message):
    with pytest.raises(SpecdecError, match=message):
        tokenizer(tmp_path, chat_template=template).encode_chat(messages)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("tokenizer.json", '{"model": '),
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", '{"chat_template": [3]}'),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, text):
    (write_tokenizer(tmp_path) / file).write_text(text)
    with pytest.raises(SpecdecError, match=f"Cannot read .*{file}"):
        Tokenizer.from_folder(tmp_path)
