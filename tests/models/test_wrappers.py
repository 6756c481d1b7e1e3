"""The user's own function or Flax module."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import specdec
from specdec import SpecdecError, drafters
from specdec.contracts import Nodes
from specdec.testing import check_model

VOCAB, WIDTH, CONTEXT = 11, 8, 24
ONE = np.zeros((1, CONTEXT), np.int32)


class Attending(nnx.Module):
    """Flax's own attention, whose cache takes one token a call."""

    def __init__(self, decode):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=decode, rngs=rngs)
        if decode:
            self.attention.init_cache((1, CONTEXT, WIDTH))

    def __call__(self, tokens):
        x, mask = (
            self.embed(tokens),
            None if self.attention.decode else nnx.make_causal_mask(tokens),
        )
        return 9 * self.embed.attend(self.attention(x, mask=mask))


class Running(nn.Module):
    """A recurrent state, which setting the counter back does not restore."""

    @nn.compact
    def __call__(self, tokens):
        total = self.variable("cache", "total", jnp.zeros, (1, 1, VOCAB))
        read = self.variable("cache", "read", jnp.int32, 0)
        sums = total.value + nn.Embed(VOCAB, VOCAB)(tokens).cumsum(1)
        if not self.is_initializing():
            total.value, read.value = sums[:, -1:], read.value + tokens.shape[1]
        return 3 * jnp.sin(3 * sums)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(Running().init)(jax.random.key(0), ONE)


def running(variables, tokens):
    return Running().apply(variables, tokens, mutable=["cache"])[0]


def test_an_nnx_module_with_flaxs_attention_keeps_the_contract():
    reference = specdec.wrap_function(lambda m, x: m(x), Attending(False), max_context=CONTEXT)
    module = Attending(True)
    check_model(specdec.wrap_flax(module, max_context=CONTEXT), reference)
    assert module.attention.cache_index[...] == 0
    with pytest.raises(SpecdecError, match="leave `counter` out"):
        specdec.wrap_flax(module, max_context=CONTEXT, counter="cache_index")


@pytest.mark.slow
def test_a_recurrent_module_drafts_a_tree_for_its_own_function(variables):
    target = specdec.wrap_function(running, variables, max_context=CONTEXT)
    draft = specdec.wrap_flax(Running(), variables, max_context=CONTEXT)
    tree = drafters.DraftTree(draft, nodes=4, length=3, branching=2, beam=2)
    results = specdec.generate(target, [[1, 2, 3], [4] * 9], drafter=tree)
    for result in results:
        text = result.prompt_tokens + result.tokens
        best = jax.jit(running)(variables, np.array([text])).argmax(-1)
        assert result.tokens == best[0, len(result.prompt_tokens) - 1 : -1].tolist()
        assert result.finish_reason == "context"
        assert result.stats.tokens_per_round > 2


def test_a_counter_that_does_not_undo_the_state_is_caught(variables):
    model = specdec.wrap_flax(Running(), variables, max_context=CONTEXT, counter="read")
    with pytest.raises(AssertionError, match="rollback is wrong"):
        check_model(model)


def test_hidden_states_are_refused_by_name(variables):
    model = specdec.wrap_function(running, variables, max_context=CONTEXT)
    nodes = Nodes.chain(ONE, ONE[:, 0], ONE[:, 0])
    with pytest.raises(SpecdecError, match="FunctionModel shows no hidden states"):
        model.extend(model.init_cache(1, CONTEXT, CONTEXT), nodes, taps=(1,))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda _, x: x, {}, r"float logits, \[2, 24, vocabulary\], not \['int32"),
        (lambda _, x: jnp.ones((len(x), 5)), {}, "float logits"),
        (lambda _, x: (1.0 * x[..., None], 0), {}, "one array"),
        (lambda _, x: np.array(x), {}, "under jax.jit.*TracerArrayConversionError"),
        (None, {}, "callable"),
        (running, {"max_context": 0}, "max_context"),
        (lambda _, x: 1.0 * x[..., None], {"info": "mine"}, "ModelInfo"),
    ],
)
def test_a_function_that_does_not_fit_is_refused(function, options, message):
    with pytest.raises(SpecdecError, match=message):
        specdec.wrap_function(function, None, **{"max_context": CONTEXT} | options)


def test_a_module_that_does_not_fit_is_refused(variables):
    class Growing(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            text = self.variable("cache", "text")
            text.value = jnp.concatenate([text.value, tokens], 1)
            return jax.nn.one_hot(tokens, VOCAB)

    for arguments, options, message in [
        ((running, variables), {}, "Linen or NNX module, not function"),
        ((Running(),), {}, "needs its variables"),
        ((Running(), {"params": variables["params"]}), {}, "has no cache"),
        ((Running(), variables), {"counter": "index"}, "'index'. Running has read, total"),
        ((Growing(), {"cache": {"text": ONE}}), {}, "changes its cache"),
        ((Attending(True), variables), {}, "its own variables"),
    ]:
        with pytest.raises(SpecdecError, match=message):
            specdec.wrap_flax(*arguments, max_context=CONTEXT, **options)
