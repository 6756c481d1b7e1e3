"""A field that is added later changes a stored run's identity only if it is set."""

import dataclasses
from pathlib import Path

import pytest

from specdec import Drafter, Sampling, SpecdecError, drafters, pytree, training
from specdec.methods.registry import describe
from specdec.storage.identity import Flexible, as_json, call_pattern, differences
from specdec.training import runs
from specdec.training.examples import digest
from tests.released import calls


def extended(old, module, **fields):
    """A class of the same name with more fields."""
    body = {"__annotations__": dict.fromkeys(fields, object), "__module__": module, **fields}
    is_pytree = issubclass(old, Drafter | Sampling | training.Objective)
    return (pytree if is_pytree else dataclasses.dataclass(frozen=True))(
        type(old.__name__, (old,), body)
    )


def grown(record, **values):
    """The record as it would be if its class in specdec had gained three fields."""
    made = dataclasses.field(default_factory=tuple)
    new = extended(type(record), type(record).__module__, later=0.5, latest=None, made=made)
    return new(**vars(record), **values)


CHANGES = [{"later": 0.25}, {"latest": 0}, {"made": (1,)}]


@pytest.mark.parametrize("part", ["config", "rope", "stretch"])
def test_in_a_models_config(model, expected, part):
    def identity(**values):
        config, rope = model.config, model.config.rope
        if part == "stretch":
            rope = dataclasses.replace(rope, stretch=grown(rope.stretch, **values))
        config = dataclasses.replace(config, rope=grown(rope, **values) if part == "rope" else rope)
        config = grown(config, **values) if part == "config" else config
        return as_json(runs.identify(dataclasses.replace(model, config=config)))

    assert identity().split()[0] == expected["model"]
    assert len({identity(), *(identity(**values) for values in CHANGES)}) == 4


@pytest.mark.parametrize("part", ["objective", "settings", "examples"])
def test_in_a_training_run(model, part):
    def train(**values):
        parts = {"objective": calls.objectives(model)["tuned"], "settings": calls.SETTINGS}
        if part == "examples":
            parts["examples"] = [grown(each, **values) for each in calls.EXAMPLES]
        else:
            parts |= {"examples": calls.EXAMPLES, part: grown(parts[part], **values)}
        return training.train(out="tuned", progress=pytest.fail, **parts)

    assert train() == Path("tuned")
    for values in CHANGES:
        with pytest.raises(SpecdecError, match="holds another run"):
            train(**values)


def test_in_the_sampling_of_trajectories(model, expected):
    found = calls.collect(model, sampling=grown(Sampling()))
    assert calls.summary(found) == expected["trajectories"]
    assert digest(map(grown, found)) == expected["trajectories digest"]
    for values in CHANGES:
        with pytest.raises(SpecdecError, match="its sampling is"):
            calls.collect(model, sampling=grown(Sampling(), **values))


@pytest.mark.filterwarnings("ignore:.*(already in|earlier results)")
def test_in_a_benchmark(model, expected):
    lookup, sampling = drafters.Lookup(length=2), Sampling()
    report = calls.benchmark(model, "bench", grown(lookup), sampling=grown(sampling))
    assert report.overall["lookup"].speedup.value == pytest.approx(expected["speedup"])
    for values in CHANGES:
        with pytest.raises(SpecdecError, match="methods was"):
            calls.benchmark(model, "bench", grown(lookup, **values))
        with pytest.raises(SpecdecError, match="sampling was"):
            calls.benchmark(model, "bench", sampling=grown(sampling, **values))


def test_in_a_nested_drafter():
    def differs(inner):
        drafter = drafters.Fallback((drafters.Lookup(), inner))
        current = Flexible(describe(drafter), call_pattern(drafter, describe))
        return bool(differences({"method": stored}, {"method": current}))

    stored = describe(drafters.Fallback((drafters.Lookup(), drafters.Jacobi(3))))
    assert not differs(grown(drafters.Jacobi(3)))
    assert differs(grown(drafters.Jacobi(3), later=1.0))
    assert differs(drafters.Jacobi())


def test_a_default_does_not_match_another_stored_value(model):
    with pytest.raises(SpecdecError, match=r"its smoothing is 0\.1, not 0\.0"):
        calls.train(training.NextToken(model), "tuned")


def test_a_field_named_like_a_setting_counts_too(model, monkeypatch):
    own = extended(training.NextToken, __name__, steps=3)
    assert calls.train(own(model, 0.1), "tuned") == Path("tuned")
    monkeypatch.setattr(runs, "is_finished", lambda _: True)
    calls.train(own(model), "new")
    with pytest.raises(SpecdecError, match="objective's steps is 3, not 5"):
        calls.train(own(model, steps=5), "new")


def test_the_fields_of_a_users_own_example_are_always_hashed():
    own = extended(training.Example, __name__, notes=())
    assert digest([own([1], [2])]) != digest([training.Example([1], [2])])
