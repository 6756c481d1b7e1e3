"""Arrays from a trainer's mesh, onto a model's own."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import load_file

import specdec
from specdec.checkpoints import arrays as from_memory
from specdec.runtime import swapping
from tests.checkpoints import write_checkpoint
from tests.loading.test_arrays import assert_same
from tests.runtime.test_update import answers, compilations  # noqa: F401


def sharded(folder):
    """Over explicit axes, and in another order of the devices."""
    mesh = jax.make_mesh((2, 4), ("fsdp", "tp"), devices=jax.devices()[::-1])
    return {
        name: jax.device_put(x, NamedSharding(mesh, PartitionSpec(None if len(x) % 2 else "fsdp")))
        for name, x in load_file(folder / "model.safetensors").items()
    }


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"mesh": "data=2,model=4"}),
        ("qwen3_moe", {"mesh": "model=3", "quantize": "int4"}),
        ("qwen2", {"mesh": "data=2,model=2", "replicate": True, "native": False}),
    ],
)
@pytest.mark.parametrize("on_devices", [False, True])
def test_the_shards_are_those_of_load(tmp_path, monkeypatch, family, options, on_devices):
    old, new = (write_checkpoint(tmp_path / str(seed), family, seed=seed) for seed in (0, 1))
    monkeypatch.setattr(from_memory, "_has_accelerator", lambda: on_devices)
    model = specdec.models.from_arrays(old, sharded(old), **options)
    assert_same(model, specdec.load(old, **options))
    assert_same(model.with_arrays(sharded(new)), specdec.load(new, **options))


@pytest.mark.parametrize("mesh", [None, "data=2,model=2"])
def test_an_update_compiles_nothing(tmp_path, monkeypatch, compilations, mesh):  # noqa: F811
    old, new = (write_checkpoint(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    monkeypatch.setattr(from_memory, "_has_accelerator", lambda: True)
    monkeypatch.setattr(swapping, "platform", lambda: "gpu")
    model, options = specdec.load(old, mesh=mesh, native=False), {"max_new_tokens": 6}
    newer = model.with_arrays(sharded(new))
    with specdec.Engine(model, batch_size=1, capacity=32) as engine:
        before = engine.submit([5, 6, 7], **options).result()
        compilations.clear()
        monkeypatch.setattr(swapping, "np", type("NoHost", (), {"ndim": np.ndim}))
        engine.update(target=newer)
        after = engine.submit([5, 6, 7], **options).result()
        assert compilations == []
    with specdec.Engine(newer, batch_size=1, capacity=32) as fresh:
        assert answers([fresh.submit([5, 6, 7], **options).result()]) == answers([after])
    assert after.logprobs != before.logprobs
