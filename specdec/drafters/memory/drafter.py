"""The `Memory` drafter, after STAND (arXiv 2506.04708) and RACER (2604.14885)."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from specdec.contracts import Context, Model, Proposal, Review, State, TextCodec
from specdec.contracts.noise import gumbel_at
from specdec.contracts.sampling import by_row
from specdec.contracts.trees import with_root
from specdec.decoding.shared import SharedState
from specdec.drafters.common.tree_growth import Children, Frontier, TreeDrafter, grow
from specdec.drafters.lookup import matches_before
from specdec.drafters.memory import copies, files, table
from specdec.drafters.memory.estimates import GREEDY, SAMPLED, Evidence
from specdec.drafters.memory.table import KEPT, ORDERS, Table, keys_of
from specdec.errors import SpecdecError, check_type, set_integer
from specdec.ops.platforms import bounded_while, by_platform, columns
from specdec.ops.reductions import log_normalizer, top_k
from specdec.ops.rows import pick
from specdec.pytrees import pytree, replace_unchecked, static
from specdec.storage.sealed import Place

_TAIL = max(ORDERS)
_BEAM, _BRANCHING = 3, 5
_FLOOR, _HIGHEST_FLOOR = 0.04, 0.3
"""The children of a less likely node are hardly ever verified. It rises with the running rows."""
_LONGEST_REJECTED = 3
"""A longer n-gram that ends in a rejected token hardly ever occurs."""
_SHARPNESS = 1.3
"""Under the target's noise, the choice is surer than the probabilities alone say."""
_MEAN_GUMBEL = 0.577
_REPEAT_ACCEPTANCE = 0.95

Tip = tuple[Int[Array, "B W _"], ...]
"""Of each node of a frontier: its last tokens, and the lengths of its matches in the text."""


@pytree
class Memory(TreeDrafter):
    """Drafts from what the target has written and predicted, in this request and in earlier ones.

    For each n-gram that the target has scored, rejected ones too, a table keeps its likeliest next
    tokens and their probabilities. At each node these are weighed with the matches in the request's
    own text. The table is shared state, and a request reads only the entries of its own scope.

    Attributes:
        nodes: The most draft tokens a round.
        length: The greatest depth.
        size: The table's entries, of 32 bytes each. A token takes about ten.
        start: The entries that every scope starts with. `of` and `load` set it.
        tokenizer: The fingerprint of the one that `start` was made with.
    """

    nodes: int = static(default=15)
    length: int = static(default=15)
    size: int = static(default=1 << 20)
    start: UInt32[Array, "entries words"] | None = dataclasses.field(default=None, repr=False)
    tokenizer: str | None = static(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        set_integer(self, "size", table.WAYS, 1 << 26)

    @classmethod
    def of(cls, shared: SharedState, scope: Hashable = None) -> "Memory":
        """A memory that starts with all that one scope of `shared` knows."""
        check_type("shared", shared, SharedState, "a specdec.SharedState, such as engine.shared")
        if (found := memory_in(shared.drafter)) is None:
            raise SpecdecError("This SharedState has not been used with a Memory, or with auto.")
        state, number = shared.copy_of(scope)
        known = [x.of_scope(number) for own in _parts(state, Table) for x in _copies_of(own)]
        start = np.zeros((0, table.WORDS), np.uint32) if found.start is None else found.start
        before = table.used(start)
        entries = table.filled(np.concatenate([*known, before]), max(found.size, len(before)))
        tokenizer = _fingerprint(shared.tokenizer, shared.vocab_size)
        return cls(start=jax.device_put(entries), tokenizer=tokenizer)

    @classmethod
    def load(cls, path: Place, target: Model) -> "Memory":
        """A memory that starts with what `save` wrote. A damaged file is refused."""
        check_type("target", target, Model, "a model from specdec.load")
        entries, tokenizer = files.read(path)
        memory = cls(start=jax.device_put(table.filled(entries, len(entries))), tokenizer=tokenizer)
        memory._check_tokenizer(target, str(path))
        return memory

    def save(self, path: Place) -> None:
        """Writes `start`, from which the answers can be read. It replaces no other kind of file."""
        if self.start is None or self.tokenizer is None:
            raise SpecdecError("A drafter holds nothing that it learns. Save Memory.of(shared).")
        files.write(path, table.used(self.start), self.tokenizer)

    def check(self, target: Model) -> None:
        if target.vocab_size > table.MOST_IDS:
            raise SpecdecError(f"A Memory holds token ids below {table.MOST_IDS:,}. Use Lookup.")
        self._check_tokenizer(target, "This memory")

    def init_shared(self, target: Model) -> Table:
        return Table.empty(self.size)

    def separates_scopes(self, shared: State) -> bool:
        return True

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        weigh, before = self.evidence(context)

        def expand(tip: Tip, frontier: Frontier) -> tuple[Children, Tip]:
            evidence, tip = weigh(tuple(pick(x, frontier.origins) for x in tip), frontier.tokens)
            return _children(evidence, context.history.length + frontier.depth - 1, context), tip

        # The root is grown as a certain first node, so that `expand` compiles only once.
        root = jnp.repeat(context.history.last(1)[:, None], _BRANCHING, 2)
        first = Children(root, jnp.zeros(root.shape).at[:, 0, 0].set(context.room > 0))
        whole = replace_unchecked(self, nodes=self.slots + 1, length=self.depth + 1)
        beam = max(_BEAM, self.nodes // 6)
        tip = tuple(jnp.repeat(x, beam, 1) for x in before)
        rows = 1 if context.live_rows is None else context.live_rows
        floor = jnp.minimum(_FLOOR * rows, _HIGHEST_FLOOR)
        tree = grow(whole, first, expand, lambda _: context.room > 0, tip, beam, floor)[0]
        assert tree.chances is not None
        nodes = tree.tokens[:, 1:], tree.parents[:, 1:] - 1, jnp.maximum(tree.count - 1, 0)
        return Proposal(*nodes, chances=tree.chances[:, 1:]), state

    def evidence(self, context: Context) -> tuple[Callable[..., tuple[Evidence, Tip]], Tip]:
        """A function that adds tokens to a tip and weighs their children, and the root's parent."""
        text, tail = copies.searched_text(context.history), context.history.last(_TAIL + 1)
        census = copies.Census.of(text)

        def weigh(tip: Tip, tokens: Int[Array, "B W"]) -> tuple[Evidence, Tip]:
            tails = jnp.concatenate([tip[0][..., 1:], tokens[..., None]], -1)
            lengths = copies.extended(text, tip[1], tokens)
            # A runner-up for the node's own place often comes right after it, as in LogitSpec.
            keys = jnp.concatenate([keys_of(tails, ORDERS), keys_of(tip[0], (2,))], -1)
            found = context.shared.find(keys, _scopes(context), self.start)
            return Evidence.of(found, copies.longest(text, lengths), census), (tails, lengths)

        return weigh, (tail[:, None, :-1], matches_before(text, tail[:, :-1])[:, None])

    def learn(self, shared: Table, context: Context, review: Review) -> Table:
        target, proposal = review.distributions, review.proposal
        last = pick(with_root(review.path + 1, 0), review.accepted)
        accepted = with_root(pick(target.shape.lineage, last), True)
        tokens, probs = _predictions(review)
        # A logits processor may have overruled the likeliest token.
        chosen = pick(context.history.tokens, target.history.length[:, None] + target.shape.depths)
        is_known = accepted & (target.shape.depths < _gained(context, review)[:, None])
        is_chosen = is_known & by_row(target.sampling.greedy_rows, accepted)
        tokens = tokens.at[..., 0].set(jnp.where(is_chosen, chosen, tokens[..., 0]))
        is_wanted = is_known[..., None] | (np.array(ORDERS) <= _LONGEST_REJECTED)
        is_wanted &= with_root(proposal.live, True)[..., None] & (context.room > 0)[:, None, None]
        keys, news = keys_of(_tails(review), ORDERS), (tokens[:, :, None], probs[:, :, None])
        return shared.updated(keys, _scopes(context), self.start, *news, is_wanted)

    def _check_tokenizer(self, target: Model, name: str) -> None:
        if self.tokenizer and self.tokenizer != _fingerprint(
            target.info.tokenizer, target.vocab_size
        ):
            raise SpecdecError(
                f"{name} was made with another tokenizer than that of {target.info.name}. It is "
                "left as it is. Start another memory for this model."
            )


@pytree
class Repeats(Memory):
    """Only repeats earlier answers, after a match of 24 tokens. So it costs next to nothing.

    It suits a draft model or head, which predicts the rest better than a table does.
    """

    branches = False

    @classmethod
    def like(cls, memory: Memory) -> "Repeats":
        """One that knows what `memory` does, and has room for as much text."""
        size = max(memory.size // 8, table.WAYS)
        return cls(memory.length, memory.length, size, memory.start, memory.tokenizer)

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        def draft_one(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            depth, text, chances = carry
            keys = keys_of(lax.dynamic_slice_in_dim(text, depth, _TAIL, 1)[:, None], (_TAIL,))
            found = context.shared.find(keys, _scopes(context), self.start)
            probs = found.probs[:, 0, 0]
            share = probs[:, 0] / jnp.maximum(probs.sum(1), 1e-6)
            chance = chances[:, depth] * _REPEAT_ACCEPTANCE * share
            text = text.at[:, _TAIL + depth].set(found.tokens[:, 0, 0, 0])
            return depth + 1, text, chances.at[:, depth + 1].set(chance)

        def goes_on(carry: tuple[Array, ...]) -> Bool[Array, ""]:
            return (carry[0] < self.depth) & (carry[2][:, carry[0]] > 0).any()

        text = jnp.pad(context.history.last(_TAIL), ((0, 0), (0, self.slots)))
        chances = with_root(jnp.zeros((len(text), self.slots)), context.room > 0)
        carry: tuple[Array, ...] = jnp.int32(0), text, chances
        _, text, chances = bounded_while(self.depth, goes_on, draft_one, carry)
        count = (chances[:, 1:] > 0).sum(1, dtype=jnp.int32)
        return Proposal.chain(text[:, _TAIL:], count, chances=chances[:, 1:]), state

    def learn(self, shared: Table, context: Context, review: Review) -> Table:
        most, start = review.path.shape[1] + 1, review.distributions.history.length - _TAIL
        text = context.history.window(start, _TAIL + most)
        keys = keys_of(text[:, np.arange(most)[:, None] + np.arange(_TAIL)], (_TAIL,))
        is_wanted = jnp.arange(most) < (_gained(context, review) * (context.room > 0))[:, None]
        news = text[:, _TAIL:, None, None], jnp.ones(1)
        return shared.updated(keys, _scopes(context), self.start, *news, is_wanted[..., None])


def memory_in(drafter: Any) -> Memory | None:
    """The first `Memory` that a drafter is made of."""
    return next(iter(_parts(drafter, Memory)), None)


def _parts(tree: Any, kind: type) -> list[Any]:
    return [x for x in jax.tree.leaves(tree, lambda x: isinstance(x, kind)) if isinstance(x, kind)]


def _copies_of(stacked: Table) -> list[Table]:
    """Each shard of a mesh has learnt into a table of its own."""
    return [*map(Table, stacked.entries, stacked.clock)]


def _fingerprint(tokenizer: TextCodec | None, vocab_size: int) -> str:
    return tokenizer.fingerprint if tokenizer else f"{vocab_size} ids"


def _scopes(context: Context) -> UInt32[Array, "B 1 1"]:
    scopes = jnp.zeros_like(context.room) if context.scopes is None else context.scopes
    return jnp.uint32(scopes)[:, None, None]


def _gained(context: Context, review: Review) -> Int[Array, " B"]:
    return context.history.length - review.distributions.history.length


def _children(evidence: Evidence, position: Int[Array, " B"], context: Context) -> Children:
    sampling, log_probs = context.sampling, evidence.log_probs()
    tokens = jnp.pad(evidence.tokens, ((0, 0), (0, 0), (0, 1)), constant_values=-1)

    def sampled() -> Array:
        scores = log_probs[..., SAMPLED] / by_row(sampling.logit_scale, tokens)
        noise = gumbel_at(context.noise, position, lax.collapse(tokens, 1)).reshape(tokens.shape)
        perturbed = _SHARPNESS * (scores + jnp.where(tokens < 0, _MEAN_GUMBEL, noise))
        return jax.nn.log_softmax(perturbed if context.noise.shared else scores)

    probs = jnp.exp(sampling.either(lambda: log_probs[..., GREEDY], sampled))[..., :-1]
    found = lax.top_k(lax.collapse(probs * evidence.is_real, 0, 2), _BRANCHING)
    best, order = (x.reshape(*tokens.shape[:2], -1) for x in found)
    return Children(jnp.take_along_axis(tokens, order, -1), jnp.minimum(best, 1))


def _tails(review: Review) -> Int[Array, "B N+1 tail"]:
    """The last tokens of the text up to the root, and up to each slot."""
    target = review.distributions
    depths, places = target.shape.depths, jnp.arange(_TAIL)
    # Place `i` of a node's tail holds the token at depth `wanted`, where the root's is 0.
    wanted = depths[..., None] + places - (_TAIL - 1)
    on_path = target.shape.lineage[:, :, None] & (depths[:, None, None, 1:] == wanted[..., None])
    drafted = (on_path * target.tokens[:, None, None]).sum(-1)
    return jnp.where(wanted > 0, drafted, pick(target.history.last(_TAIL), wanted + _TAIL - 1))


def _predictions(review: Review) -> tuple[Int[Array, "B N+1 K"], Float[Array, "B N+1 K"]]:
    """The target's likeliest tokens after each node, and their probabilities."""
    logits = review.logits

    def best(logits: Float[Array, "B V"]) -> tuple[Array, Array]:
        top, tokens = top_k(logits, min(KEPT, logits.shape[1]))
        return tokens, jnp.nan_to_num(jnp.exp(top - log_normalizer(logits)[:, None]))

    def live_nodes() -> tuple[Array, Array]:
        count = review.proposal.count.max() + 1
        return columns(logits.shape[1], count, lambda index: best(logits[:, index]))

    def all_nodes() -> tuple[Array, Array]:
        tokens, probs = (x.reshape(*logits.shape[:2], -1) for x in best(lax.collapse(logits, 0, 2)))
        return tokens, probs

    return by_platform(cpu=live_nodes, gpu=all_nodes)
