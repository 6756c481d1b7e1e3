"""Guessing from a corpus, after Infini-gram (Liu et al.)."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specdec.contracts import MOST_SLOTS, Context, Drafter, Model, Proposal, State
from specdec.drafters.corpus_index import CorpusIndex
from specdec.errors import SpecdecError, set_integer
from specdec.pytrees import pytree, static

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1
_DOUBT = 8.0
"""Over the match's length: how many unseen occurrences are assumed to continue differently."""

_Ranges = Int[Array, "R 2"]
"""Starts and ends of stretches of the suffix array."""


@pytree
class Corpus(Drafter):
    """Proposes the token that most often follows the longest match of the text's end in a corpus.

    It repeats that with each guess appended. Ties go to the lowest id.

    Attributes:
        index: The corpus.
        length: The most tokens to propose.
        min_match: The proposal ends at a shorter match.
        max_match: The longest match to look for.
        probes: Occurrences whose next token is counted. The most frequent token is sure to be
            found if there are no more occurrences than this, or if it follows over 1 in `probes`.
    """

    index: CorpusIndex
    length: int = static(default=7)
    min_match: int = 2
    max_match: int = static(default=16)
    probes: int = static(default=16)

    def __post_init__(self) -> None:
        if not isinstance(self.index, CorpusIndex):
            raise SpecdecError(
                f"index must be a CorpusIndex, not {self.index!r:.60}. "
                "Use CorpusIndex.load, CorpusIndex.from_files or CorpusIndex.build."
            )
        set_integer(self, "length", 1, MOST_SLOTS)
        set_integer(self, "max_match", 1, 256)
        set_integer(self, "min_match", 1, self.max_match)
        set_integer(self, "probes", 1, 1024)

    @property
    def slots(self) -> int:
        return self.length

    @property
    def branches(self) -> bool:
        return False

    def check(self, target: Model) -> None:
        tokenizer, remedy = target.info.tokenizer, f"Build it again for {target.info.name}."
        if tokenizer and self.index.fingerprint not in ("", tokenizer.fingerprint):
            raise SpecdecError(f"The corpus index was built with another tokenizer. {remedy}")
        if self.index.largest_id >= target.vocab_size:
            raise SpecdecError(
                f"The corpus index has token id {self.index.largest_id:,}, beyond the target's "
                f"vocabulary of {target.vocab_size:,}. {remedy}"
            )

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        tokens, chances = jax.vmap(self._continue)(context.history.last(self.max_match))
        count = (tokens >= 0).sum(1, dtype=jnp.int32)
        return Proposal.chain(jnp.maximum(tokens, 0), count, chances=chances), state

    def _continue(self, ending: Int[Array, " M"]) -> tuple[Array, Array]:
        """One row's guesses, -1 once there is no match, and their chances."""
        lengths = jnp.arange(self.max_match + 1)

        def guess(carry: tuple[_Ranges, Array], _: None) -> tuple[tuple, tuple]:
            ranges, is_live = carry
            sizes = ranges[:, 1] - ranges[:, 0]
            matched = jnp.where(sizes > 0, lengths, 0).max()
            is_live &= matched >= self.min_match
            token, votes = _most_frequent(self.index, ranges[matched], matched, self.probes)
            chance = jnp.float32(votes) / (sizes[matched] + _DOUBT / jnp.maximum(matched, 1))
            carry = _extended(self.index, ranges, token), is_live
            return carry, (jnp.where(is_live, token, -1), jnp.where(is_live, chance, 0))

        # Derived from the row, so that its type under `shard_map` stays the same in the loop.
        is_live = ending[-1] >= 0
        start = _occurrences(self.index, ending), is_live
        _, (tokens, chances) = lax.scan(guess, start, length=self.length)
        return tokens, jnp.cumprod(jnp.float32(chances))


def _occurrences(index: CorpusIndex, ending: Int[Array, " M"]) -> _Ranges:
    """For each length from 0 to `M`, where that much of `ending` occurs with a token after it."""
    width = ending.shape[0]
    # Padding must not match the separator.
    ending = jnp.where(ending < 0, _HIGHEST, ending)
    patterns = jnp.stack([jnp.append(ending, after) for after in (0, _HIGHEST)])
    patterns = jnp.pad(patterns, ((0, 0), (0, width)), constant_values=_LOWEST)
    steps = jnp.arange(width + 1)
    patterns = patterns[:, width - steps[:, None] + steps].swapaxes(0, 1)
    everything = jnp.zeros_like(patterns[..., 0]) + jnp.array([0, len(index)], jnp.int32)
    return _search(index, everything, 0 * steps, patterns)


def _extended(index: CorpusIndex, ranges: _Ranges, token: Array) -> _Ranges:
    """The occurrences once `token` is appended: each match narrows to a longer one."""
    patterns = jnp.stack([jnp.append(token, after) for after in (0, _HIGHEST)])
    longer = _search(index, ranges[:-1], jnp.arange(len(ranges) - 1), patterns[None])
    return jnp.concatenate([ranges[:1], longer])


def _most_frequent(
    index: CorpusIndex, places: Int[Array, " 2"], matched: Array, probes: int
) -> tuple[Array, Array]:
    """The commonest probed token after a match, and its count. Equal tokens lie in one run."""
    size, steps = places[1] - places[0], jnp.arange(probes)
    # `steps * size // probes`, without overflow.
    spots = places[0] + steps * (size // probes) + steps * (size % probes) // probes
    tokens = _read(index, spots, matched)
    patterns = jnp.stack([tokens, tokens + 1], 1)[..., None]
    runs = _search(index, jnp.broadcast_to(places, (probes, 2)), matched + 0 * steps, patterns)
    counts = runs[:, 1] - runs[:, 0]
    return tokens[counts.argmax()], counts.max()


def _search(
    index: CorpusIndex, within: _Ranges, skip: Int[Array, " R"], patterns: Int[Array, "#R 2 W"]
) -> _Ranges:
    """In each range, the first suffix whose tokens after `skip` are not below each pattern."""
    steps = jnp.arange(patterns.shape[-1])
    offsets = skip[:, None, None] + steps

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) // 2
        text = _read(index, middle[..., None], offsets)
        # The first difference decides. Its place is doubled, and odd if the text is greater.
        ranks = jnp.where(text == patterns, _HIGHEST, 2 * steps + (text > patterns))
        is_below = (ranks.min(-1) & 1 == 0) & (low < high)
        return jnp.where(is_below, middle + 1, low), jnp.where(is_below, high, middle)

    low, high = (jnp.repeat(within[:, side, None], 2, 1) for side in (0, 1))
    return lax.fori_loop(0, len(index).bit_length(), halve, (low, high))[0]


def _read(index: CorpusIndex, spots: Array, offsets: Array) -> Array:
    """Tokens of the suffixes at `spots`. Reads past the corpus give its last token, a separator."""
    return jnp.take(
        index.tokens, jnp.take(index.suffixes, spots, mode="clip") + offsets, mode="clip"
    )
