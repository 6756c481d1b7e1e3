"""The `generate`, `demo` and `index` commands, on a tiny checkpoint."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys
import threading

import pytest

import specdec
from specdec.cli.grouping import arrived_groups
from specdec.cli.main import main
from specdec.methods.config_files import read_config
from specdec.methods.registry import METHODS, describe
from specdec.methods.setups import Setup
from specdec.text.conversation import next_turn
from tests.checkpoints import edit_json, write_checkpoint, write_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("model"))))


@pytest.fixture
def command(folder, capsys):
    def run(*flags, name="generate"):
        status = main([name, f"--target={folder}", *(f.replace("MODEL", folder) for f in flags)])
        return status, *capsys.readouterr()

    return run


def test_json_lines_are_the_librarys_results(command, folder, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("one\none\n[red]two\n")
    flags = ["--method=plain", "--temperature=1", "--seed=5", "--max_new_tokens=9", "--json"]
    status, out, _ = command(f"--prompts={prompts}", *flags)
    options = dict(sampling=specdec.Sampling(1), seed=5, max_new_tokens=9, batch_size=1)
    expected = specdec.generate(specdec.load(folder), ["one", "one", "[red]two"], **options)
    assert status == 0
    assert [json.loads(line) for line in out.splitlines()] == [r.to_dict() for r in expected]


def test_a_saved_memory_drafts_the_same_answer_and_a_cold_run_gets_advice(command, tmp_path):
    path = tmp_path / "memory"
    flags = ["--prompt=one", "--temperature=1", "--seed=5", "--max_new_tokens=50", "--eos_ids="]
    status, first, cold = command(*flags, "--method=memory:size=4096", f"--save_memory={path}")
    assert status == 0 and re.search(r"; [\d.]+ tokens/s;", cold) and "specdec train" in cold
    status, again, warm = command(*flags, "--method=memory", f"--memory={path}")
    rounds = [int(re.search(r"in (\d+) rounds", err)[1]) for err in (cold, warm)]
    assert (status, again) == (0, first) and rounds[1] < rounds[0]

    path.write_bytes(damaged := path.read_bytes()[:-3])
    for flag in ("memory", "save_memory"):
        status, out, err = command(*flags, "--method=memory", f"--{flag}={path}")
        assert (status, out) == (2, "") and f"{path} is damaged" in err
    assert path.read_bytes() == damaged
    assert "a method with a memory" in command(*flags, "--method=lookup", "--save_memory=x")[2]


def test_a_batch_answers_in_order_up_to_a_bad_prompt(command, folder, tmp_path):
    texts, prompts = ["one", "two and three", "four"], tmp_path / "prompts.txt"
    prompts.write_text("\n".join([*texts, "long " * 100_000, "five"]))
    flags = ["--method=plain", "--temperature=1", "--seed=5", "--max_new_tokens=9", "--json"]
    status, out, err = command(f"--prompts={prompts}", "--batch_size=2", *flags)
    options = dict(sampling=specdec.Sampling(1), seed=5, max_new_tokens=9, batch_size=1)
    expected = specdec.generate(specdec.load(folder), texts, **options)
    assert status == 2 and "line 4" in err
    assert [json.loads(line)["tokens"] for line in out.splitlines()] == [r.tokens for r in expected]


def test_every_turn_is_answered_in_the_files_order(command, folder, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes('{"turns": ["é", "two"]}\n{"turns": ["three"]}'.encode("cp1252"))
    flags = [f"--prompts={path}", "--encoding=cp1252", "--method=plain", "--max_new_tokens=9"]
    lines = [json.loads(line) for line in command(*flags, "--json")[1].splitlines()]
    model = specdec.load(folder)
    second = next_turn(model.info, "é", lines[0]["text"], "two", chat=True)
    expected = specdec.generate(model, ["é", second, "three"], max_new_tokens=9, batch_size=1)
    assert [line["tokens"] for line in lines] == [result.tokens for result in expected]
    assert [line.get("turn") for line in lines] == [1, 2, None]
    assert len(command(*flags, "--json", "--turns=1")[1].splitlines()) == 2


def test_a_batch_does_not_wait_for_a_writer_who_waits_for_it():
    answered = threading.Event()

    def lines():
        yield 1
        assert answered.wait(10)
        yield 2
        raise specdec.SpecdecError("bad")

    groups = arrived_groups(lines(), 8)
    assert next(groups) == [1]
    answered.set()
    assert next(groups) == [2]
    with pytest.raises(specdec.SpecdecError, match="bad"):
        next(groups)


def test_a_draft_prints_plain_decodings_text_and_says_what_ran(command, folder, monkeypatch):
    _, plain, _ = command("--prompt=hello", "--method=plain", "--max_new_tokens=12", "--json")
    flags = ["--prompt=hello", "--method=draft", "--draft=MODEL", "--max_new_tokens=12"]
    status, out, err = command(*flags)
    assert (status, out) == (0, json.loads(plain)["text"] + "\n")
    assert "Method draft: DraftModel(" in err and "draft tokens accepted" in err

    flags.remove("--method=draft")
    monkeypatch.setattr("specdec.cli.demo._TARGET", folder)
    status, out, _ = command(*flags, name="demo")
    assert status == 0
    assert ("the target has int16 weights" in out) == specdec.ops.native_available()
    for shown in (
        "Method auto drafts a",
        "Plain",
        "Speculative",
        "tokens/s",
        "Speed-up",
        "The tokens are the same.",
    ):
        assert shown in " ".join(out.split())


def test_an_index_feeds_the_corpus_method(command, tmp_path):
    flags = ["--prompt=hello", "--max_new_tokens=12", "--json"]
    plain = json.loads(command("--method=plain", *flags)[1])
    (tmp_path / "text.txt").write_text("hello" + plain["text"])
    index = tmp_path / "text.index"
    assert command(f"--out={index}", str(tmp_path / "text.txt"), name="index")[0] == 0
    result = json.loads(command("--method=corpus", f"--index={index}", *flags)[1])
    assert result["tokens"] == plain["tokens"]
    assert result["stats"]["accepted"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "either --prompt"),
        ("--prompt=a --prompts=b", "either --prompt"),
        ("--prompt=", "empty"),
        ("--prompts=missing.txt", "missing.txt"),
        ("--prompt=a b", "quote"),
        ("--prompt=a --field=b", "only with --prompts"),
        ("--prompt=a --temprature=1", "temprature"),
        ("--prompt=a --temperature=nan", "temperature"),
        ("--prompt=a --top_k=many", "top_k"),
        ("--prompt=a --top_p=0.5", "no effect when greedy"),
        ("--prompt=a --method=magic", "Choose from auto, plain"),
        ("--prompt=a --method=draft", "takes 1 draft"),
        ("--prompt=a --method=plain --draft=MODEL", "takes 0 draft"),
        ("--prompt=a --method=lookup --nodes=4", "nodes does not apply"),
        ("--prompt=a --method=lookup --length=x", "whole numbers"),
        ("--prompt=a --method=lookup --length=0", "from 1 to"),
        ("--prompt=a --method=draft --draft=MODEL --rule=", "no rule ''"),
        ("--prompt=a --method=corpus", "needs --index"),
        ("--prompt=a --verifier=rejection", "would not repeat"),
        ("--prompt=a --batch_size=2000000000", "GB is available"),
        ("--prompt=a --lenience=0.5", "verifier=lenient"),
        ("--prompt=a --draft_quantize=int8", "needs --draft"),
        ("--prompt=a --method=recycling --verifier=block", "one chain"),
        ("--prompt=a --config=missing.json", "missing.json"),
    ],
)
def test_bad_input_gives_a_short_message(command, flags, message):
    status, out, err = command(*flags.split())
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]


def test_the_program_exits_without_a_traceback(tmp_path):
    arguments = ["generate", f"--target={tmp_path}", "--prompt=a"]
    done = subprocess.run(
        [sys.executable, "-m", "specdec", *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert "config.json" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "name", ["draft", "chain", "tree", "lookup", "jacobi", "lookahead", "recycling"]
)
def test_each_option_of_a_method_changes_its_drafter(name, target):
    method = METHODS[name]
    base = dict(target="t", method=name, draft=["d"] * method.drafts[0])
    if "rule" in method.options:
        base["rule"] = "confidence"
    changes = dict(length=6, nodes=11, rule="heuristic", confidence=0.25, lookup=True)
    options = [key for key in method.options if key != "translate"]  # It needs two tokenizers.
    setups = [Setup(**base)] + [Setup(**base | {key: changes[key]}) for key in options]
    shown = {describe(s.options(target, [target] * len(s.draft))["drafter"]) for s in setups}
    assert len(shown) == len(setups)


def test_sampling_flags_reach_generate(target):
    values = dict(temperature=0.5, top_k=3, top_p=0.9, min_p=0.1, repetition_penalty=1.2)
    setup = Setup(target="t", method="plain", verifier="lenient", lenience=0.3, stop="x", **values)
    options = setup.options(target, [])
    assert dataclasses.asdict(options["sampling"]) == values
    assert (options["verifier"], options["stop"]) == (specdec.verifiers.Lenient(0.3), ("x",))


def test_a_config_file_round_trips_and_flags_win(command, tmp_path, monkeypatch):
    setup = Setup(target="elsewhere", method="plain", max_new_tokens=3, stop=["é\n"], chat=False)
    path = tmp_path / "setup.json"
    path.write_text(setup.to_json(), encoding="utf-16")
    assert Setup(**read_config(path)) == setup
    monkeypatch.setenv("HOME", str(tmp_path))  # A shell leaves the ~ in --config=~/ as it is.
    assert read_config("~/setup.json") == read_config(path)
    assert len(json.loads(command(f"--config={path}", "--prompt=a", "--json")[1])["tokens"]) == 3


def test_the_shipped_pair_is_a_valid_config():
    assert Setup(**read_config("configs/smollm2.py")).draft


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2}', "Upgrade"),
        ('{"lenght": 2}', "unknown key, 'lenght'"),
        ('{"max_new_tokens": "many"}', "max_new_tokens takes int"),
        ("[1]", "one JSON object"),
        ('{"method": ', "line 1"),
        pytest.param("{}" + " " * 2**20 + "x", "Shorten it", id="huge"),
    ],
)
def test_a_bad_config_is_explained(command, tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content)
    status, _, err = command(f"--config={tmp_path / 'bad.json'}", "--prompt=a")
    assert status == 2 and message in err


def test_flags_overrule_the_checkpoint_at_any_value_and_its_penalties_apply(
    command, folder, tmp_path
):
    own = dict(temperature=0.7, top_k=3, top_p=0.5, min_p=0.1, repetition_penalty=2)
    folder = shutil.copytree(folder, tmp_path / "model")
    edit_json(folder / "generation_config.json", **own)
    model = specdec.load(folder)
    for name, neutral in vars(specdec.Sampling()).items():
        setup = Setup(str(folder), sampling="checkpoint", **{name: neutral})
        assert setup.make_sampling(model) == specdec.Sampling(**own | {name: neutral})
        assert json.loads(setup.to_json())[name] == neutral
    with pytest.raises(specdec.SpecdecError, match="top_k has no effect when greedy"):
        Setup(str(folder), sampling="checkpoint", temperature=0, top_k=2).make_sampling(model)

    edit_json(folder / "generation_config.json", presence_penalty=-50)
    flags = ["--prompt=hello", "--method=plain", "--max_new_tokens=9", "--json"]
    out = command(*flags, f"--target={folder}", "--sampling=checkpoint", "--temperature=0")[1]
    greedy = specdec.generate(
        model, "hello", sampling=specdec.Sampling(repetition_penalty=2), max_new_tokens=9
    )
    assert json.loads(out)["tokens"] == greedy.tokens[:1] * 9 != greedy.tokens
