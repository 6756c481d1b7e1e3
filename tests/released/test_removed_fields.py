"""Stored configs and benchmarks still open, although they name fields that have been removed."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from specdec import SpecdecError, drafters, pytree, testing
from specdec.analysis import Contestant
from specdec.analysis.bench.timing import weight_bytes
from specdec.methods.config_files import read_config
from specdec.methods.setups import Setup
from tests.released import calls
from tests.released.conftest import edit_header

pytestmark = pytest.mark.filterwarnings("ignore:.*(already in|earlier results)")

AUTO = (
    "Fallback(drafters=[Lookup(length=15, matches=2, min_match=1), "
    "DraftTree(model={name}, rule=CostAware(costs=...), nodes=15, length=10, branching=3, "
    "beam={beam}, floor=0.2, copies=4)], nodes=15, costs=..., enough=6.0), Match(), {size} bytes"
)


def store_method(identity):
    edit_header(
        "bench", {"methods": {"plain": "Plain(), Match(), 31680 bytes", "lookup": identity}}
    )


def test_a_benchmark_of_auto_with_copies_and_a_roofline(model, expected):
    class Skipping(testing.TableModel):
        skips_dead_tokens = True

    draft = pytree(Skipping)(np.zeros((1, 3, 3), np.float32))
    costs = drafters.Costs([1 + 0.1 * drafted for drafted in range(32)], draft_step=0.05)
    auto = drafters.auto(draft, draft, costs=costs)
    _, lookup, tree = auto.drafters  # That of 0.1 had no memory, and neither of these settings.
    members = lookup, dataclasses.replace(tree, deferred=None)
    auto = dataclasses.replace(auto, drafters=members, pass_tokens=None)

    def reopen(beam=2, more_bytes=0):
        size = weight_bytes(model, auto) + more_bytes
        store_method(AUTO.format(name=draft.info.name, beam=beam, size=size))
        return calls.benchmark(model, "bench", auto).overall["lookup"].speedup.value

    assert reopen() == reopen(more_bytes=8) == pytest.approx(expected["speedup"])
    for other in ({"beam": 3}, {"more_bytes": 12}):
        with pytest.raises(SpecdecError, match="methods was"):
            reopen(**other)


def test_a_benchmark_of_the_command_with_copies(model, expected):
    def reopen(spec):
        identity = {"target": "base", "method": spec}
        method = Contestant(drafters.Lookup(), identity=identity)
        return calls.benchmark(model, "bench", method).overall["lookup"].speedup.value

    store_method({"target": "base", "method": "tree:copies=4:beam=2"})
    assert reopen("tree:beam=2") == pytest.approx(expected["speedup"])
    with pytest.raises(SpecdecError, match="method of lookup was 'tree:beam=2'"):
        reopen("tree:beam=3")


def test_a_config_with_copies():
    stored = {"version": 1, "target": "base", "draft": "base", "method": "tree:copies=4:beam=2"}
    Path("old.json").write_text(json.dumps(stored))
    assert Setup(**read_config("old.json")).method == "tree:beam=2"
