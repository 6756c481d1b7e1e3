"""`decode` inside the caller's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import specdec
from specdec import Sampling, drafters
from specdec.models import TransformerConfig, random_transformer

CONFIG = TransformerConfig(vocab_size=32, max_context=64, layers=1)
TOKENS = np.arange(24).reshape(8, 3)
SEEDS = np.arange(8)
BUDGETS = 1 + 2 * np.arange(8)


@specdec.pytree
class Counting(drafters.Lookup):
    """Counts the rounds that its shard plays, in a state that starts as a plain constant."""

    def init(self, context):
        return super().init(context), 0

    def propose(self, state, context):
        proposal, inner = super().propose(state[0], context)
        return proposal, (inner, state[1] + context.room.any())

    def observe(self, state, context, review):
        return super().observe(state[0], context, review), state[1] + ~context.room.any()

    def report(self, state):
        return {"played": state[1][None]}


def answer(target, tokens, seeds, budgets, drafter=None):
    return specdec.decode(
        target,
        tokens,
        seeds=seeds,
        max_new_tokens=budgets,
        capacity=24,
        drafter=drafter or Counting(length=2),
        sampling=specdec.Sampling(temperature=0.7),
    )


@pytest.fixture(scope="module")
def model():
    return random_transformer(CONFIG)


@pytest.fixture(scope="module")
def expected(model):
    return answer(model, TOKENS, SEEDS, BUDGETS, drafters.Plain()).tokens


def check(decoded, expected):
    np.testing.assert_array_equal(np.reshape(decoded.tokens, expected.shape), expected)
    # No shard played a round for another's sake.
    np.testing.assert_array_equal(np.ravel(decoded.drafter["played"]), np.ravel(decoded.rounds))
    assert len(set(np.ravel(decoded.rounds))) > 1


def test_shard_map(model, expected):
    mesh = jax.make_mesh((8,), ("rows",))
    rows = jax.device_put((TOKENS, SEEDS, BUDGETS), NamedSharding(mesh, P("rows")))
    mapped = jax.shard_map(answer, mesh=mesh, in_specs=(P(), *[P("rows")] * 3), out_specs=P("rows"))
    check(jax.jit(mapped)(model, *rows), expected)


def test_a_shard_map_that_leaves_an_axis_to_xla_is_refused():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "model"))
    specs = dict(in_specs=(P(), *[P("data")] * 3), out_specs=P("data"))
    mapped = jax.shard_map(answer, mesh=mesh, axis_names={"data"}, **specs)
    with pytest.raises(specdec.SpecdecError, match=r"leaves the axes \['model'\]"):
        jax.jit(mapped).trace(random_transformer(CONFIG, mesh=mesh), TOKENS, SEEDS, BUDGETS)


def test_pmap(model, expected):
    mapped = jax.pmap(answer, in_axes=(None, 0, 0, 0))
    check(mapped(model, TOKENS[:, None], SEEDS[:, None], BUDGETS[:, None]), expected)


@pytest.mark.matrix
def test_jit_with_a_model_on_a_mesh(expected):
    target = random_transformer(CONFIG, mesh="data=8")
    check(jax.jit(answer)(target, TOKENS, SEEDS, BUDGETS), expected)


@pytest.mark.matrix
def test_rows_need_not_fill_the_shards(expected):
    target = random_transformer(CONFIG, mesh="data=4,model=2")
    decoded = answer(target, TOKENS[:5], SEEDS[:5], BUDGETS[:5], drafters.Plain())
    np.testing.assert_array_equal(decoded.tokens, expected[:5])


def test_default_seeds_count_on_through_the_shards():
    model = specdec.testing.TableModel(jnp.zeros((1, 32, 32)))

    def sample(tokens):
        return specdec.decode(model, tokens, max_new_tokens=6, sampling=Sampling(1)).tokens

    tokens = np.ones((16, 1), np.int32)
    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("rows", "copies"))
    mapped = jax.shard_map(sample, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    for found in (jax.pmap(sample)(tokens.reshape(8, 2, 1)), jax.jit(mapped)(tokens)):
        np.testing.assert_array_equal(np.reshape(found, (16, -1)), sample(tokens))
