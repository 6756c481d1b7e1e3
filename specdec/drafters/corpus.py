"""Drafting from a corpus, after Infini-gram (Liu et al.)."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specdec.contracts import MOST_SLOTS, Context, Drafter, Model, Proposal, State
from specdec.drafters.common.corpus_index import CorpusIndex
from specdec.errors import SpecdecError, set_integer
from specdec.pytrees import pytree, static

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1
_SMOOTHING = 8.0
"""Divided by the match's length, the unseen occurrences assumed to continue differently."""

_Range = Int[Array, " 2"]
"""The start and end of a stretch of the suffix array."""


@pytree
class Corpus(Drafter):
    """Proposes the token that most often follows the longest match of the text's end in a corpus.

    Ties go to the lowest id. Each draft token lengthens the match, and the occurrences that agree
    with it vote on the next one, until their documents end.

    Attributes:
        index: The corpus.
        length: The most tokens to propose.
        min_match: The shortest match that counts.
        max_match: The longest match to look for.
        probes: Occurrences whose next token is counted. The most frequent token is sure to be
            found if there are no more occurrences than this, or if it follows over 1 in `probes`.
    """

    index: CorpusIndex
    length: int = static(default=7)
    min_match: int = 2
    max_match: int = static(default=16)
    probes: int = static(default=16)

    branches = False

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
        tokens, probs = jax.vmap(self._continue)(context.history.last(self.max_match))
        count = (tokens >= 0).sum(1, dtype=jnp.int32)
        return Proposal.chain(jnp.maximum(tokens, 0), count, chances=probs), state

    def _continue(self, ending: Int[Array, " M"]) -> tuple[Array, Array]:
        """One row's draft tokens, -1 once no occurrence is left, and acceptance probabilities."""

        def draft_one(places: _Range, matched: Array) -> tuple[_Range, tuple[Array, Array]]:
            size = places[1] - places[0]
            token, votes, places = _most_frequent(self.index, places, matched, self.probes)
            prob = jnp.float32(votes) / (size + _SMOOTHING / jnp.maximum(matched, 1))
            return places, (jnp.where(size > 0, token, -1), jnp.float32(prob))

        matched, places = _longest_match(self.index, ending)
        places = jnp.where(matched >= self.min_match, places, 0)
        lengths = matched + jnp.arange(self.length)
        drafted: tuple[Array, Array] = lax.scan(draft_one, places, lengths)[1]
        tokens, probs = drafted
        return tokens, jnp.cumprod(probs)


def _longest_match(index: CorpusIndex, ending: Int[Array, " M"]) -> tuple[Array, _Range]:
    """How much of `ending` occurs with a token after it, and where. Tries all lengths at once."""
    width = ending.shape[0]
    lengths = jnp.arange(width + 1)
    # Padding must not match the separator.
    ending = jnp.where(ending < 0, _HIGHEST, ending)
    # The suffixes that start with a match and have a token after it lie between the match followed
    # by 0, which sorts above the separator, and the match followed by the highest id.
    patterns = jnp.stack([jnp.append(ending, after) for after in (0, _HIGHEST)])
    patterns = jnp.pad(patterns, ((0, 0), (0, width)), constant_values=_LOWEST)
    patterns = patterns[:, width - lengths[:, None] + lengths]
    bounds = _search(index, jnp.array([0, len(index)]), 0, patterns)
    matched = jnp.where(bounds[0] < bounds[1], lengths, 0).max()
    return matched, bounds[:, matched]


def _most_frequent(
    index: CorpusIndex, places: _Range, matched: Array, probes: int
) -> tuple[Array, Array, _Range]:
    """The commonest probed token after a match, its count, and where another token follows it."""
    size, steps = places[1] - places[0], jnp.arange(probes)
    # `steps * size // probes`, without overflow.
    spots = places[0] + steps * (size // probes) + steps * (size % probes) // probes
    tokens = _read(index, spots, matched)
    # Equal tokens lie in one run, which starts with those that end a document.
    afters = jnp.array([[_LOWEST], [0], [_HIGHEST]])
    runs = _search(index, places, matched, jnp.stack(jnp.broadcast_arrays(tokens, afters), -1))
    counts = runs[2] - runs[0]
    best = counts.argmax()
    return tokens[best], counts[best], runs[1:, best]


def _search(
    index: CorpusIndex, places: _Range, skip: Array | int, patterns: Int[Array, "*K W"]
) -> Int[Array, "*K"]:
    """For each pattern, the first suffix in `places` that is not below it after `skip` tokens."""
    steps = jnp.arange(patterns.shape[-1])

    def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        found, stride = carry
        spots = found + stride - 1
        text = _read(index, spots[..., None], skip + steps)
        # The first difference decides. Its place is doubled, and odd if the text is greater.
        ranks = jnp.where(text == patterns, _HIGHEST, 2 * steps + (text > patterns))
        is_below = (ranks.min(-1) & 1 == 0) & (spots < places[1])
        return jnp.where(is_below, found + stride, found), stride >> 1

    size = jnp.int32(places[1] - places[0])
    stride = jnp.where(size > 0, 1 << (31 - lax.clz(size)), 0)
    # Built from the patterns, so that it varies as they do under `shard_map`.
    start = 0 * patterns[..., 0] + places[0]
    return lax.while_loop(lambda carry: carry[1] > 0, advance, (start, stride))[0]


def _read(index: CorpusIndex, spots: Array, offsets: Array) -> Array:
    """Tokens of the suffixes at `spots`. Reads past the corpus give its last token, a separator."""
    return jnp.take(
        index.tokens, jnp.take(index.suffixes, spots, mode="clip") + offsets, mode="clip"
    )
