"""The indices of the round that docs/architecture.md works through, from the real loop."""

import jax
import jax.numpy as jnp
import numpy as np

import specdec

seen = {}


@specdec.pytree
class Counting(specdec.testing.TableModel):
    def extend(self, cache, nodes, taps=()):
        seen["nodes"] = nodes
        return super().extend(cache, nodes, taps)

    def commit(self, cache, count, path=None):
        seen["commit"] = count, path
        return cache


@specdec.pytree
class FixedTree(specdec.Drafter):
    slots = 5

    def propose(self, state, context):
        tokens, parents = jnp.array([[20, 13, 21, 14, 30]]), jnp.array([[-1, -1, 0, 1, 3]])
        return specdec.Proposal(tokens, parents, count=jnp.array([5])), state

    def observe(self, state, context, review):
        seen["review"] = review


def test_the_loop_has_these_indices_and_a_transformer_keeps_the_branches_apart(target):
    counting = Counting(np.eye(32, k=1, dtype=np.float32)[None])
    step = next(specdec.rounds(counting, [10, 11, 12], drafter=FixedTree(), max_new_tokens=8))
    nodes, review, (count, path) = seen["nodes"], seen["review"], seen["commit"]

    assert nodes.tokens.tolist() == [[12, 20, 13, 21, 14, 30]]
    assert nodes.parents.tolist() == [[-1, 0, 0, 1, 2, 4]]
    assert nodes.positions.tolist() == [[2, 3, 3, 4, 4, 5]]
    assert review.logits.argmax(-1).tolist() == [[13, 21, 14, 22, 15, 31]]
    assert step.path == [1, 3] and step.tokens == [13, 14, 15]
    assert count.tolist() == [3] and path[0, :3].tolist() == [0, 2, 4]

    extend = jax.jit(type(target).extend)
    empty = target.init_cache(batch=1, capacity=16, slots=6)

    def read(text, cache=empty, committed=0):
        """The logits after a chain of tokens, and the cache that holds it."""
        tokens = np.pad(text, (0, 6 - len(text)))[None]
        chain = specdec.Nodes.chain(tokens, np.array([committed]), np.array([len(text)]))
        scores, cache = extend(target, cache, chain)
        return scores.logits[0, len(text) - 1], cache

    prefilled = target.commit(read([10, 11])[1], np.array([2]))
    scores, cache = extend(target, prefilled, nodes)
    branches = [[], [20], [13], [20, 21], [13, 14], [13, 14, 30]]
    for logits, branch in zip(scores.logits[0], branches, strict=True):
        np.testing.assert_allclose(logits, read([10, 11, 12, *branch])[0], atol=1e-3)

    continued, _ = read([15], target.commit(cache, count, path), committed=5)
    np.testing.assert_allclose(continued, read([10, 11, 12, 13, 14, 15])[0], atol=1e-3)
