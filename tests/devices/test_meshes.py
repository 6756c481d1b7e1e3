import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import specdec
from experiments.common import programs
from specdec import Sampling, SpecdecError, drafters
from specdec.checkpoints.tensors import StoredTensor
from specdec.decoding import parallel
from specdec.models import TransformerConfig, random_transformer
from specdec.models.placement import device_bytes
from specdec.models.shapes import SHAPES
from specdec.models.sharding import mesh_of
from specdec.runtime import jobs
from tests.checkpoints import SETTINGS, write_checkpoint, write_tokenizer
from tests.drafters.table import DRAFTERS
from tests.models.passes import TOKENS, full_pass

matrix = pytest.mark.matrix
MESHES = ["data=8", "model=8", "data=2,model=4"]
CONFIG = TransformerConfig(vocab_size=32, max_context=64, layers=1)
PROMPTS = [[1, 2, 3, 1, 2], [4], [5, 0, 1, 2, 3, 4, 5, 0], [9, 9, 9], [7, 8]]


def answers(target, prompts=PROMPTS, **options):
    """Greedy answers, then sampled ones, from one compilation."""
    options = dict(max_new_tokens=20, seed=3) | options
    return [
        result
        for sampling in (Sampling(), Sampling(temperature=0.8, top_p=0.95))
        for result in specdec.generate(target, prompts, sampling=sampling, **options)
    ]


def tokens(results):
    return [result.tokens for result in results]


@pytest.fixture(scope="module")
def expected():
    return tokens(answers(random_transformer(CONFIG)))


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        pytest.param(name, mesh, marks=() if (name, mesh) == ("tree", MESHES[2]) else matrix)
        for name in DRAFTERS
        for mesh in MESHES
    ],
)
def test_every_drafter_gives_the_tokens_of_one_device(expected, name, mesh):
    target = random_transformer(CONFIG, mesh=mesh)
    drafter = DRAFTERS[name](target, random_transformer(CONFIG, quantize="int4"))
    results = answers(target, drafter=drafter)
    assert tokens(results) == expected
    assert sum(result.stats.drafted for result in results) > 0


@specdec.pytree
class Turning(specdec.Drafter):
    """Loops as often as its longest row has room. A turn of the ring makes all devices meet."""

    ring: jax.Array
    turns: bool
    slots = 1

    def init(self, context):
        return self.ring, 0 * context.room

    def propose(self, state, context):
        def step(_, state):
            ring = jax.lax.cond(self.turns, lambda x: jnp.roll(x, 1), lambda x: x, state[0])
            return ring, state[1] + 1

        state = jax.lax.fori_loop(0, context.room.max(), step, state)
        return specdec.Proposal.chain(context.history.last(1) + state[0][0]), state

    def report(self, state):
        return {"steps": state[1]}


def test_no_data_shard_leaves_a_loop_in_which_all_devices_meet():
    target = random_transformer(CONFIG, mesh=MESHES[2])
    ring = jax.device_put(np.arange(8), NamedSharding(mesh_of(target), PartitionSpec("model")))

    @jax.jit
    def decode(target, drafter):
        return specdec.decode(target, [[1], [2]], max_new_tokens=[2, 9], drafter=drafter)

    compiled = decode.lower(target, Turning(ring, False)).compile()
    assert "collective-permute" in programs.collectives(programs.instructions(compiled.as_text()))
    # With the ring at rest, shards that part ways fail here instead of hanging below.
    resting = compiled(target, Turning(ring, False))
    assert resting.drafter["steps"][0] == resting.drafter["steps"][1] > 9
    np.testing.assert_array_equal(compiled(target, Turning(ring, True)).tokens, resting.tokens)


@matrix
def test_a_sharded_draft_proposes_what_it_does_on_one_device(expected):
    config = dataclasses.replace(CONFIG, head_dim=32)
    runs = [
        answers(
            random_transformer(config, mesh=mesh),
            drafter=drafters.DraftModel(
                random_transformer(config, quantize="int8", native=False, mesh=mesh)
            ),
        )
        for mesh in (None, MESHES[2])
    ]
    assert [(r.tokens, r.stats) for r in runs[0]] == [(r.tokens, r.stats) for r in runs[1]]


@matrix
@pytest.mark.hub
@pytest.mark.parametrize("mesh", MESHES)
def test_a_real_model_gives_the_tokens_of_one_device(mesh):
    name, prompts = "HuggingFaceTB/SmolLM2-135M-Instruct", ["Count: 1, 2, 3, 1, 2,", "The sky is"]
    options = dict(max_new_tokens=8, chat=False)
    sharded = answers(specdec.load(name, mesh=mesh), prompts, drafter=drafters.Lookup(), **options)
    assert tokens(sharded) == tokens(answers(specdec.load(name), prompts, **options))


@matrix
def test_stop_strings_and_streams_work_on_a_mesh(tmp_path):
    folder = write_tokenizer(write_checkpoint(tmp_path, num_hidden_layers=1))
    one, many = specdec.load(folder), specdec.load(folder, mesh=MESHES[2])
    options = dict(max_new_tokens=12, eos_ids=(), seed=0, sampling=Sampling(temperature=1))
    options["stop"] = specdec.generate(one, "abc", **options).text[4:6]
    results = [specdec.generate(model, ["abc", "xy"], **options) for model in (one, many)]
    assert tokens(results[0]) == tokens(results[1])
    assert [result.finish_reason for result in results[1]] == ["stop", "length"]
    assert "".join(p.text for p in specdec.stream(many, "abc", **options)) == results[0][0].text


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "qwen2" else matrix) for name in SETTINGS]
)
def test_every_family_gives_the_same_logits_when_nothing_divides(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    # A mesh of the user's own, with JAX's default types of axes.
    sharded = specdec.load(folder, mesh=jax.make_mesh((2, 4), ("data", "model")))
    whole = specdec.load(folder, native=False)
    np.testing.assert_allclose(full_pass(sharded, TOKENS), full_pass(whole, TOKENS), atol=1e-4)
    assert device_bytes(sharded) < 0.6 * whole.nbytes


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"quantize": "int8"}, 1e-4), ({"quantize": "int4"}, 1e-4), ({"dtype": "bfloat16"}, 0.2)],
)
@matrix
def test_other_precisions_shard_too(settings, tolerance):
    config = TransformerConfig(vocab_size=104, head_dim=32, mlp_width=128, layers=1)
    whole, sharded = (
        random_transformer(config, native=False, mesh=mesh, **settings)
        for mesh in (None, "model=4")
    )
    np.testing.assert_allclose(full_pass(sharded, TOKENS), full_pass(whole, TOKENS), atol=tolerance)
    assert device_bytes(sharded) < 0.35 * whole.nbytes


def test_matrices_are_read_in_shards(tmp_path, monkeypatch):
    folder, read, shapes = write_checkpoint(tmp_path), StoredTensor.read, []
    monkeypatch.setattr(StoredTensor, "read", lambda self: shapes.append(self.shape) or read(self))
    specdec.load(folder, mesh="model=2")
    assert {len(shape) for shape in shapes} == {1}


@pytest.mark.parametrize(
    ("name", "most"), [("llama-3-8b", 1.01), ("llama-3-70b", 1.01), ("smollm2-135m", 1.25)]
)
def test_each_device_holds_its_share(name, most):
    shaped = functools.partial(random_transformer, SHAPES[name], dtype="bfloat16", abstract=True)
    assert 1 <= 8 * device_bytes(shaped(mesh="model=8")) / shaped(native=False).nbytes < most


def test_a_round_has_two_all_reduces_a_layer_and_only_the_target_is_split(monkeypatch):
    # The draft has the target's shapes, so that XLA could confuse their shardings.
    config = TransformerConfig(vocab_size=48, kv_heads=4, layers=2)
    target = random_transformer(config, mesh=MESHES[2])
    draft = random_transformer(config, mesh=MESHES[2], replicate=True, native=False)
    job = next(jobs.plan(target, PROMPTS, drafter=drafters.DraftModel(draft), max_new_tokens=600))
    job.start()
    calls, step = [], parallel.step

    def spy(*arguments):
        calls.append((step.lower(*arguments), device_bytes(arguments[3])))
        pools, *rest = step(*arguments)
        keys = [pool[0].keys for pool in pools.values()]
        assert [x.sharding.shard_shape(x.shape)[:2] for x in keys] == [(1, 1), (1, 4)]
        return pools, *rest

    monkeypatch.setattr(parallel, "step", spy)
    job.advance(1)
    ((lowered, pool_bytes),) = calls
    compiled = lowered.compile()
    one_round = programs.instructions(compiled.as_text())
    # Besides the layers, one for the embedding and one for the logits.
    found = programs.collectives(one_round)
    assert found.pop("scalar all-reduce") < 16
    assert found == {"all-reduce": 2 * config.layers + 1, "all-gather": 1}
    assert not programs.faults(one_round, [], [(config.width, config.vocab_size)])
    assert compiled.memory_analysis().alias_size_in_bytes >= pool_bytes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh": "data=3,model=4"}, "needs 12 devices, and JAX sees 8"),
        ({"mesh": "data=2,data=2"}, "written like"),
        ({"mesh": "model=0"}, "written like"),
        ({"mesh": ""}, "written like"),
        ({"mesh": (2, 4)}, "must be a jax.sharding.Mesh"),
        ({"mesh": "model=2", "native": True}, "cannot split a layer over 2"),
        ({"replicate": True}, "together with a mesh"),
        ({"mesh": "model=2", "offload": True}, "one device"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(SpecdecError, match=message):
        specdec.load(tmp_path, **settings)


def test_other_axes_and_mixed_meshes_are_refused():
    with pytest.raises(SpecdecError, match="axes 'data' and 'model'"):
        random_transformer(CONFIG, mesh=Mesh(jax.devices(), ("x",)))
    target, draft = (random_transformer(CONFIG, mesh=mesh) for mesh in MESHES[1:])
    with pytest.raises(SpecdecError, match="different meshes"):
        specdec.generate(target, [1], drafter=drafters.DraftModel(draft))
