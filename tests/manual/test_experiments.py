"""Runs each launcher's quick mode as a user would, and checks what it wrote."""

import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from experiments.device_checks.report import Report
from tests.manual.forking import run_script

ROOT = Path(__file__).parents[2]
EXPERIMENTS = ROOT / "experiments"
LAUNCHERS = sorted(path.stem for path in EXPERIMENTS.glob("*.py"))
NEEDS_LIBTPU = "compile_for_tpu"  # It runs only through its make target, which has no network.
LABEL = "QUICK RUN"

# These start interpreters of their own, or are tested without some packages.
NOT_FORKED = ("check_device", "peers")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*arguments):
    one_device = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=one_device, check=False)


def launch(name, *flags):
    run = python if name in NOT_FORKED else run_script
    return run(EXPERIMENTS / f"{name}.py", *flags)


def quick(name, *flags):
    """What a quick run prints. All that it writes must be labelled, and lie in results/quick."""
    done = launch(name, "--quick", *flags)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(LABEL)
    written = [path for path in Path().rglob("*") if path.is_file()]
    assert [path for path in written if not path.is_relative_to("results/quick")] == []
    for path in Path("results/quick", name).glob("*"):
        assert path.suffix not in (".md", ".png") or LABEL.encode() in path.read_bytes(), path
    return done.stdout


def entries(path):
    return [json.loads(line) for line in Path("results/quick", path).read_text().splitlines()[1:]]


def parts(name, *expected):
    """The rows of each part, all of which must have written a table and a figure."""
    folder = Path("results/quick", name)
    assert {path.stem for path in folder.glob("*.jsonl")} == set(expected)
    assert all((folder / f"{part}.{end}").exists() for part in expected for end in ("md", "png"))
    return [entries(f"{name}/{part}.jsonl")[0]["rows"] for part in expected]


def column(rows, name):
    return [row[name] for row in rows]


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text, re.MULTILINE)]


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_launcher_is_in_the_index_and_has_a_test(name):
    assert f"| [{name}.py]({name}.py) |" in (EXPERIMENTS / "README.md").read_text("utf-8")
    if name.startswith("compile_for_"):  # These have environments of their own.
        stage = f"stage {name.replace('_', '-')} FLAGS=--quick"
        assert stage in (ROOT / ".ci" / "run").read_text()
    else:
        tests = [test for key, test in globals().items() if key.startswith(f"test_{name}")]
        assert any("quick" in test.__code__.co_names for test in tests)


def test_the_links_of_the_index_exist():
    links = re.findall(r"\]\(([^)#]+)", (EXPERIMENTS / "README.md").read_text("utf-8"))
    assert links and [link for link in links if not (EXPERIMENTS / link).exists()] == []


def test_help_lists_a_launchers_own_flags_and_those_of_the_harness():
    scripts = [EXPERIMENTS / f"{name}.py" for name in LAUNCHERS if name != NEEDS_LIBTPU]
    for script in scripts:
        source = script.read_text("utf-8")
        expected = {"quick", *re.findall(r'DEFINE_\w+\(\s*"(\w+)"', source)}
        expected |= set(re.findall(r'\b(config|out)="', source))
        expected |= {"parts"} if "define_parts(" in source else set()
        expected |= {"parts", "config", "out"} if "launch_parts(" in source else set()
        done = run_script(script, "--help")
        assert set(re.findall(r"^  --(?:\[no\])?(\w+):", done.stdout, re.MULTILINE)) == expected, (
            done.stderr
        )


def test_a_full_run_asks_for_its_prompts():
    done = launch("chen", "--parts=distribution")
    assert done.returncode and "--config.prompts=FILE" in done.stderr
    done = launch("peers")
    assert done.returncode and "Pass --prompts" in done.stderr


def test_results_of_the_release_are_read_and_shown_with_todays_headings():
    released = Path(__file__).with_name("released_table_1.jsonl")
    stored = Path(shutil.copy(released, "table_1.jsonl"))
    flags = "--out=.", "--parts=table_1", "--config.table_1=((0.6, 2),)", "--config.coin_tokens=20"
    done = launch("leviathan", *flags)
    assert done.returncode == 0, done.stderr
    assert stored.read_bytes() == released.read_bytes()
    (row,) = json.loads(released.read_text().splitlines()[1])["rows"]
    header, _, line = Path("table_1.md").read_text().splitlines()
    cells = dict(zip(*(map(str.strip, each.split("|")) for each in (header, line)), strict=True))
    assert cells["acceptance length"] == f"{row['tokens a round']:.2f}"


def test_leviathan_meets_the_formula_and_a_second_run_only_reads():
    first = quick("leviathan")
    table, _, _, lenience = parts("leviathan", "table_1", "drafts", "predictions", "lenience")
    by_formula = column(table, "acceptance length by formula")
    assert column(table, "acceptance length") == pytest.approx(by_formula, rel=0.04)
    exact, lenient = column(lenience, "acceptance rate")
    assert 0 < exact <= lenient <= 1
    assert quick("leviathan") == first
    # A value on the command line wins over the quick one, which makes this another run.
    other = launch("leviathan", "--quick", "--config.coin_tokens=7")
    assert other.returncode and "another run: coin_tokens was 200 and is now 7" in other.stderr


def test_encoders():
    quick("encoders")
    *speeds, table = parts("encoders", "whisper_speed", "t5_speed", "table_2")
    for rows in speeds:
        assert [row["same answers"] for row in rows] == ["2 of 2"] * 3
    assert [row["prompts"] for row in table] == [2, 2]
    assert all(row["acceptance rate"] > 0.5 for row in table)  # The draft is an int8 copy.


def test_chen():
    quick("chen")
    lengths, distribution = parts("chen", "lengths", "distribution")
    assert column(lengths, "task") == ["summaries", "HumanEval"]
    assert all(0 < row["fraction accepted"] <= 1 < row["acceptance length"] for row in lengths)
    exact = [row["p-value"] for row in distribution if row["verifier"] == "rejection"]
    assert len(exact) == 2 and min(exact) > 1e-4


def test_questions():
    quick("questions")
    rules, *timed = parts("questions", "rules", "chains", "trees", "losing", "batches", "driving")
    assert rules and all(0 < row["shared noise"] <= row["rejection"] <= 1 for row in rules)
    assert [len(rows) for rows in timed] == [3, 2, 2, 2, 3]
    assert all(row["speed-up"] > 0 for rows in timed for row in rows)


def test_early_exit():
    quick("early_exit")
    (prediction,), tradeoff, quality, speed = parts(
        "early_exit", "prediction", "tradeoff", "small_quality", "small_speed"
    )
    assert 0 <= prediction["probe"] <= 100
    assert column(tradeoff, "method") == ["probe, 0.9", "probe, 0.5"]
    assert all(row["speed-up"] > 0 for row in tradeoff + speed)
    assert all(row["top-1 agreement"] == 100 for row in tradeoff if row["same answers"] == "1 of 1")
    assert column(quality, "method") == ["plain", "CALM"] and quality[0]["changed answers"] == 0


def test_layers():
    quick("layers")
    _, lens, damage, coherence, similarity = parts(
        "layers", "tuned_lens", "logit_lens", "damage", "coherence", "similarity"
    )
    assert lens[0]["KL"] > lens[-1]["KL"]
    assert len(damage) == 2 and min(column(damage, "KL")) > 0
    assert (coherence[0]["skipped"], coherence[0]["agreement"]) == ("none", 100)
    # The draft is the target in int4, so their layers correspond.
    assert column(similarity, "draft's layers") == column(similarity, "layers run")


def test_trained_methods_are_raced_and_a_second_run_only_reads():
    first = quick("trained_methods", "--parts=python")
    rows = re.findall(r"^\| (plain|[A-Z].*?) +\|.*?\| ([\d.]+) ", first, re.MULTILINE)
    assert [name for name, _ in rows] == ["plain", "Lookup", "DSpark", "Jacobi Forcing"]
    assert min(float(length) for _, length in rows) == float(rows[0][1]) == 1
    again = quick("trained_methods")
    assert first[first.index("## python") :] in again and "base: step" not in again
    assert "| DSpark" in again.partition("## gsm8k")[2]


PEER = """
import http.server, json, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.do_GET()
        usage = {"completion_tokens": asked["max_tokens"]}
        for chunk in ({"choices": [{"text": " ".join(sys.argv)}]}, {"choices": [], "usage": usage}):
            self.wfile.write(f"data: {json.dumps(chunk)}\\n\\n".encode())

http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def test_peers_race_with_the_settings_that_won_their_trials(tmp_path_factory):
    server = tmp_path_factory.mktemp("peer") / "llama-server"
    arguments = "peers", f"--ik_llama={server.parent}", "--widths=int16"
    assert "has no llama-server" in launch(arguments[0], "--quick", *arguments[1:]).stderr
    server.write_text(f"#!{sys.executable}{PEER}")
    server.chmod(0o755)
    printed = quick(*arguments)
    *trials, ours, theirs = entries("peers.jsonl")
    best = max(trials, key=lambda x: x["tokens"] / (x["seconds"] - x["first"]))
    assert len(trials) == 4
    assert f"fastest with: {best['name']}\n" in printed
    assert best["name"].replace("{draft}", "") + " --host" in theirs["texts"][0]
    assert (ours["name"], ours["tokens"], theirs["tokens"]) == ("specdec", 8, 8)
    assert f"| {theirs['seconds'] / ours['seconds']:.2f}" in printed.partition("| ik_llama")[2]
    server.write_text("")  # A finished run starts nothing.
    assert quick(*arguments) == printed


def test_a_terminated_race_leaves_no_server_behind(tmp_path):
    # At its first request, this peer terminates the launcher.
    ends = 'self.do_GET(); open("pid", "w").write(str(os.getpid())); os.kill(os.getppid(), 15)'
    source = PEER.replace("json, sys", "json, os, sys").replace("self.do_GET()", ends)
    (server := tmp_path / "llama-server").write_text(f"#!{sys.executable}{source}")
    server.chmod(0o755)
    done = launch("peers", "--quick", f"--ik_llama={tmp_path}", "--widths=int16")
    if is_left := psutil.pid_exists(pid := int(Path("pid").read_text())):
        os.kill(pid, signal.SIGKILL)
    assert not is_left and done.returncode == 143


def test_memory():
    said = quick("memory", "--parts=repeat,fit")
    auto = entries("memory/repeat.jsonl")[0]["rows"][0]
    assert (auto["method"], auto["prompts"], auto["matched"]) == ("auto", 1, 1)
    first, last = map(float, re.search(r"fell from ([\d.]+) to (\d+\.\d+)", said).groups())
    assert last < first and "HIDDEN = (" in Path("results/quick/memory/fitted.py").read_text()


def test_serving():
    quick("serving")
    accepted, edit, soak = parts("serving", "accepted", "edit", "soak")
    assert column(accepted, "accepted") == [1]
    assert column(edit, "same starts") == [2, 2]
    assert (soak[-1]["requests"], soak[-1]["lost"], soak[-1]["left in the server"]) == (40, 0, 0)
    assert min(soak[-1][kind] for kind in ("answered", "refused", "abandoned")) > 0


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the server's peak from /proc.")
def test_agent():
    quick("agent")
    (first, second), soak, tools = parts("agent", "conversation", "soak", "tools")
    assert column(tools, "right") == [True] * 4 and column(tools, "requests") == [2, 2, 2, 1]
    assert column(tools, "compilations") == [0] * 4
    assert first["compilations before ready"] > second["compilations before ready"]
    for row in (first, second):
        assert row["in the turns"] == row["in the other requests"] == 0
        assert 0.8 < row["share reused"] <= 1 and row["tokens at the end"] > 400
        assert row["prompt without max_tokens"] == 250
        assert row["its finish reason"] == "stop" or row["its answer's tokens"] == 512 - 250
    assert column(soak, "requests") == [4, 8] and 8 * 6 <= soak[-1]["tokens"] <= 8 * 20


def test_tune_vs_exhaustive():
    printed = quick("tune_vs_exhaustive")
    assert "Scoring all 9 set-ups" in printed
    assert re.search(r"^\| genetic +\| 3 +\| \d/2", printed, re.MULTILINE)
    assert re.search(r"^\| random +\| 9 +\| 2/2 +\| 100.0% +\| 100.0%", printed, re.MULTILINE)


def test_resources():
    printed = quick("resources")
    assert numbers(r"^\| specdec, (?:plain|first run) +\| (\d+) ", printed) == pytest.approx(
        [64, 64], 0.2
    )


@pytest.mark.skipif(sys.platform != "linux", reason="It evicts pages with Linux's system calls.")
def test_offload():
    printed = quick("offload")
    plain, tree = numbers(r"acceptance length ([\d.]+)", printed)
    assert plain == 1 < tree and "Same tokens: True" in printed


def test_kernel_speed():
    printed = quick("kernel_speed", "--formats=bfloat16,int8", "--experts=2/4")
    timed = re.findall(r"^ *(\w+, \w+).* (\d+) rows .* GB/s", printed, re.MULTILINE)
    kernels = ("linear, bfloat16", "linear, int8", "attention, 64", "experts, 2")
    assert timed == [(kernel, rows) for kernel in kernels for rows in ("1", "4")]


def test_quality_falls_with_the_bits_and_a_second_run_only_reads():
    only = "--only=specdec/int16,specdec/int4,llama.cpp/Q4_0"
    printed = quick("quality", only)
    has_llama = all(map(importlib.util.find_spec, ("llama_cpp", "gguf")))
    assert ("| llama.cpp/Q4_0" in printed) == has_llama
    bits = numbers(r"^\| \S+ +\| ([\d.]+) ", printed)
    fine, *coarse = numbers(r"^\| \S+ +\| [\d.]+ +\| (\S+) ", printed)
    assert 16 < bits[0] < 17 and all(4.5 < each < 6.5 for each in bits[1:])
    assert fine < 1e-5 and 0.01 < min(coarse) <= max(coarse) < 0.5
    again = quick("quality", only)
    assert "Measured" not in again and again.endswith(printed.partition("| format")[2])


def test_quality_does_not_show_one_gguf_file_s_figures_for_another():
    quick("quality", "--only=specdec/int16")
    stored = entries("quality.jsonl")[-1] | {"name": "specdec/Q8_0", "gguf": "one-{}.gguf"}
    with Path("results/quick/quality.jsonl").open("a") as file:
        print(json.dumps(stored), file=file)
    assert "| specdec/Q8_0" in quick("quality", "--only=specdec/Q8_0", "--gguf=one-{}.gguf")
    other = launch("quality", "--quick", "--only=specdec/Q8_0", "--gguf=other-{}.gguf")
    assert other.returncode and "other-Q8_0.gguf" in other.stderr


@pytest.fixture
def bare_image(tmp_path_factory, monkeypatch):
    """Hides the packages that an offline GPU image lacks. Gives the file that does it."""
    lacking = "av chardet fastapi ijson llguidance ml_collections pydivsufsort pymoo"
    hook = tmp_path_factory.mktemp("image") / "sitecustomize.py"
    hook.write_text(f"import os, sys\nsys.modules.update(dict.fromkeys({lacking.split()}))\n")
    monkeypatch.setenv("PYTHONPATH", str(hook.parent))
    monkeypatch.setenv("XDG_CACHE_HOME", str(hook.parent))
    assert "ModuleNotFoundError" in python("-c", "import ijson").stderr
    return hook


def device_table():
    [path] = Path("results/quick/check_device").glob("*.md")
    return path.read_text("utf-8")


def test_check_device(bare_image):
    printed = quick("check_device", "--parts=decoding", "--acceptance=1")
    assert printed.startswith(device_table())
    # After the prompt, 24 tokens take three rounds of a head and five of a draft model.
    assert numbers(r"SET acceptance .* acceptance length (\d+\.\d+)", printed) == [8, 4.8]


def test_check_device_goes_on_after_a_part_has_crashed(bare_image):
    crash = 'if os.getenv("SPECDEC_CHECK", "").startswith("decoding"): os._exit(3)'
    bare_image.write_text(bare_image.read_text() + crash)
    done = launch("check_device", "--quick", "--parts=decoding,transformers")
    assert done.returncode == 1 and "1 of its rows failed" in done.stderr
    assert re.search(
        r"`decoding` \| \*\*FAILED.*status 3.*\n.*transformers.*tokens/s", device_table()
    )


def test_check_device_goes_on_without_kernels_that_differ_from_xla(bare_image):
    fault = """
if os.getenv("SPECDEC_CHECK", "").startswith("kernels"):
    sys.path.insert(0, {root!r})
    from specdec.ops import products
    right = products._levels
    products._levels = lambda *x: right(*x) + 1
"""
    bare_image.write_text(bare_image.read_text() + fault.format(root=str(ROOT)))
    assert launch("check_device", "--quick", "--parts=kernels,attention").returncode == 1
    rows = "pages | Passed", "int4 product | **FAILED", "SPECDEC_PALLAS=off", "kernel | Skipped"
    assert [row for row in rows if row not in device_table()] == []


def test_check_device_fails_a_speed_that_is_no_number(tmp_path):
    report = Report.begin(tmp_path, {"quick": False})
    report.add("Plain decoding", "90.1 tokens/s")
    report.add("A round", f"{float('nan'):.2f} ms")
    assert report.failures == 1


def test_check_device_keeps_to_its_time():
    assert launch("check_device", "--quick", "--minutes=0.01").returncode == 1
    assert "`device` | **OUT OF TIME**" in device_table()


def test_same_text():
    assert numbers(r"^(\d+) of 2 ", quick("same_text")) == [2, 2]


def test_rollouts():
    # tests/integrations has the parts that need Tunix.
    printed = quick("rollouts", "--parts=swap")
    assert numbers(r"median ([\d.]+) s", printed) <= numbers(r"most ([\d.]+) s", printed) != []
