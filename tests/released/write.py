"""Wrote files/ with the code of release 0.1.0. They are never written again.

    cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=. python PATH/TO/tests/released/write.py

The modules that it imports had other paths in that release.
"""

import contextlib
import gzip
import importlib
import json
import os
import pickle
import re
import shutil
from pathlib import Path
from unittest import mock

import calls

import specdec
from specdec import drafters, training
from specdec.analysis.probes import Probe
from specdec.checkpoints.export import export
from specdec.cli.main import main
from specdec.models import TransformerConfig, random_transformer
from specdec.storage import offload
from specdec.training import runs, trainer
from specdec.training.examples import digest
from tests.checkpoints import edit_json, write_tokenizer

HERE = Path(__file__).resolve().parent


def write_files():
    shutil.rmtree(HERE / "files", ignore_errors=True)
    (HERE / "files/base").mkdir(parents=True)
    os.chdir(HERE / "files")
    sizes = dict(width=16, heads=2, kv_heads=1, head_dim=8, mlp_width=32, max_context=64)
    export(random_transformer(TransformerConfig(101, **sizes), native=False), Path("base"))
    write_tokenizer(Path("base"))
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
    edit_json(Path("base/config.json"), rope_scaling=yarn)
    model = calls.load()
    assert model.config.rope.stretch

    expected = {"offload": offload_files()} | training_files(model) | result_files(model)
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for path in [*Path().rglob("*.png"), *Path().rglob(".lock"), *Path().rglob("report.*")]:
        path.unlink()
    for path in Path().rglob("commit_success.txt"):  # orbax names the folder there.
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


def stop(is_due):
    def progress(*report):
        if is_due(*report):
            raise KeyboardInterrupt

    return progress


def training_files(model):
    objectives = calls.objectives(model)
    for name in ("tuned", "medusa", "eagle", "exit"):
        calls.train(objectives[name], name)
    with contextlib.suppress(KeyboardInterrupt):
        calls.train(objectives["tuned"], "unfinished", progress=stop(lambda x: x.done == 3))
    trajectories, recording = calls.collect(model), calls.record(model)
    identities = {
        name: trainer._identity(objective, calls.EXAMPLES, calls.SETTINGS)
        for name, objective in objectives.items()
    }
    lens = training.TunedLens(model, recording=recording)
    identities["recorded"] = trainer._identity(lens, recording.examples(), calls.SETTINGS)
    drafted = {
        "medusa": calls.generate(model, drafters.Medusa(calls.load("medusa"))),
        "eagle": calls.generate(model, drafters.Eagle(calls.load("eagle"))),
    }
    probe = Probe(model, calls.EXAMPLES[:2])
    return {
        "identities": identities,
        "model": runs.identify(model),
        "trajectories": calls.summary(trajectories),
        "trajectories digest": digest(trajectories),
        "recorded tokens": recording.tokens.tolist(),
        "tuned logprobs": calls.generate(calls.load("tuned")).logprobs,
        "drafted": {name: result.to_dict() for name, result in drafted.items()},
        "lens": vars(probe.lens(calls.load("exit"))[1]),
    }


def result_files(model):
    drafters.CorpusIndex.build(calls.DOCUMENTS, model).save("corpus.index")
    Path("result.pickle").write_bytes(pickle.dumps(calls.generate(model, drafters.Lookup(2))))

    report = calls.benchmark(model, "bench")
    with contextlib.suppress(KeyboardInterrupt):
        calls.benchmark(model, "bench-unfinished", progress=stop(lambda _, done, __: done == 1))
    Path("prompts.txt").write_text("one and two\n")
    assert main(calls.BENCH_COMMAND) == 0

    setup = importlib.import_module("specdec.setups").Setup(
        target="base", method="lookup", length=(2,), max_new_tokens=8, seed=0
    )
    Path("setup.json").write_text(setup.to_json())
    with open("result.json", "w") as file, contextlib.redirect_stdout(file):
        assert main(["generate", "--config=setup.json", "--prompt=one and two", "--json"]) == 0

    Path("pairs.jsonl").write_text('{"question": "one and", "answer": "two"}\n')
    recipe = {"version": 1, "model": "base", "data": "pairs.jsonl", "out": "configured"}
    recipe |= {"objective": "medusa", "options": {"count": 2}, "prompt": "{question}"}
    Path("training.json").write_text(json.dumps(recipe | {"trainer": vars(calls.SETTINGS)}) + "\n")
    assert main(["train", "--config=training.json"]) == 0
    return {"speedup": report.overall["lookup"].speedup.value}


def offload_files():
    """A file's name and key hold the checkpoint's path and times, which the test fills in."""
    texts, sources = {}, offload._digest
    for form, native in (("xla", False), ("native", True)):
        with mock.patch.object(offload, "_digest", side_effect=sources) as spy:
            specdec.load("base", native=native, offload="pages")
        name, key = (call.args[0] for call in spy.call_args_list)
        texts[form] = {
            "name": name.replace(str(Path("base").resolve()), "FOLDER"),
            "key": re.sub(r"\[\('config\.json'.*?\]", "TIMES", key, count=1),
        }
        (path,) = Path("pages").glob("*.weights")
        Path(f"{form}.weights.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        shutil.rmtree("pages")
    return texts


if __name__ == "__main__":
    write_files()
