"""Prompt lookup: drafting by copying from the prompt and the output so far."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.contracts import MOST_SLOTS, ROOT, Context, Drafter, History, Proposal, State
from specdec.errors import set_integer
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static

LONGEST_MATCH = 24
_SHORT = 8192


def match_lengths(history: History) -> Int[Array, "B C"]:
    """For each position, how many tokens before it equal the text's last ones."""
    lengths = matches_before(history.tokens, history.last(LONGEST_MATCH))
    return jnp.where(jnp.arange(lengths.shape[1]) < history.length[:, None], lengths, 0)


def matches_before(text: Int[Array, "B T"], ending: Int[Array, "B L"]) -> Int[Array, "B T"]:
    """For each position, how many tokens before it equal the last of `ending`. -1 equals none."""
    size, longest = text.shape[1], ending.shape[1]
    padded = jnp.pad(text, ((0, 0), (longest, 0)), constant_values=-1)
    ending, lengths = jnp.where(ending < 0, -2, ending), jnp.zeros_like(text)
    for offset in range(longest):
        same = padded[:, offset : offset + size] == ending[:, offset, None]
        lengths = jnp.where(same, lengths + 1, 0)
    return lengths


def _copy_acceptance(matched: Int[Array, "..."]) -> Float[Array, "..."]:
    """The estimated probability that a match this long goes on for one more token."""
    return jnp.maximum(matched - 0.4, 0) / (matched + 0.6)


@pytree
class Lookup(Drafter):
    """Proposes what followed the longest earlier occurrence of the text's end (Saxena).

    Of equally long matches it takes the latest. A copy that reaches the end of the text repeats.
    With an encoder that reads text, it also copies from that source.

    Attributes:
        length: Tokens to copy.
        matches: Occurrences to copy from, each with a different first token.
        min_match: The shortest match that counts.
    """

    length: int = static(default=7)
    matches: int = static(default=1)
    min_match: int = 1

    def __post_init__(self) -> None:
        set_integer(self, "length", 1, MOST_SLOTS)
        set_integer(self, "matches", 1, min(16, MOST_SLOTS // self.length))
        set_integer(self, "min_match", 1, LONGEST_MATCH)

    @property
    def slots(self) -> int:
        return self.length * self.matches

    @property
    def depth(self) -> int:
        return self.length

    @property
    def branches(self) -> bool:
        return self.matches > 1

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        history = context.history.after_source()
        capacity = history.tokens.shape[1]
        if capacity <= _SHORT:
            return self._copies(history), state

        def within(size: int) -> Callable[[], Proposal]:
            return lambda: self._copies(History(history.tokens[:, :size], history.length))

        # The search goes by the shape, and in an engine that is the model's whole context.
        sizes = [size for size in (_SHORT, 4 * _SHORT) if size < capacity]
        longest = jnp.where(context.room > 0, history.length, 0).max()
        index = (longest > jnp.array(sizes)).sum()
        return lax.switch(index, [within(size) for size in (*sizes, capacity)]), state

    def _copies(self, history: History) -> Proposal:
        capacity, steps = history.tokens.shape[1], jnp.arange(self.length)
        lengths = match_lengths(history)
        lengths = jnp.where(lengths >= self.min_match, lengths, 0)
        # Each occurrence votes for its next token, a longer match with much more weight.
        votes = jnp.float32(lengths) ** 3
        all_votes = jnp.maximum(votes.sum(1), 1)
        copies, probs, count = [], [], jnp.zeros_like(history.length)
        for _ in range(self.matches):
            # The longest match wins, and then the latest. `start` is the position just after it.
            start = (lengths * capacity + jnp.arange(capacity)).argmax(1)
            matched = pick(lengths, start)
            period = jnp.maximum(history.length - start, 1)
            copies.append(pick(history.tokens, start[:, None] + steps % period[:, None]))
            agrees = history.tokens == copies[-1][:, :1]
            share = jnp.where(agrees, votes, 0).sum(1) / all_votes
            probs.append(
                share[:, None] * jnp.cumprod(_copy_acceptance(matched[:, None] + steps), 1)
            )
            count += self.length * (matched > 0)
            # The next copy must start with another token.
            lengths = jnp.where(agrees, 0, lengths)
        tokens, chances = jnp.concatenate(copies, 1), jnp.concatenate(probs, 1)
        if not self.branches:
            return Proposal.chain(tokens, count, chances=chances)
        slots = jnp.broadcast_to(jnp.arange(self.slots), tokens.shape)
        parents = jnp.where(slots % self.length == 0, ROOT, slots - 1)
        return Proposal(tokens, parents, count, chances=chances)
