"""What happened in the rounds. The loop logs it by token, so that it can be cut with the text."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specdec.decoding.rounds import RoundResult


def log_entries(result: RoundResult) -> Int[Array, "B D+1 4"]:
    """The rows of `Decoded.log` for a round's tokens. `Stats.from_log` reads the same columns."""
    proposal = result.review.proposal
    depth = jnp.broadcast_to(jnp.arange(result.tokens.shape[1]), result.tokens.shape)
    # A draft token was offered for a position if the node before it has a candidate child.
    follows = proposal.parents[:, None, :] == result.sources[:, :, None]
    offered = (follows & proposal.candidates[:, None, :]).any(-1)
    accepted = depth < result.review.accepted[:, None]
    drafted = jnp.where(depth == 0, proposal.candidates.sum(1, keepdims=True), 0)
    return jnp.stack([depth, offered | accepted, accepted, drafted], -1).astype(jnp.int32)


class Report(Mapping[str, Any]):
    """What the plug-ins report of one row. Arrays are kept compressed: most of a table is blank."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._entries = {
            name: (zlib.compress(x.tobytes(), 1), x.dtype, x.shape) if x.ndim else x.item()
            for name, x in arrays.items()
        }

    def __getitem__(self, name: str) -> Any:
        if not isinstance(entry := self._entries[name], tuple):
            return entry
        return np.frombuffer(bytearray(zlib.decompress(entry[0])), entry[1]).reshape(entry[2])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts for one answer. Tokens cut off by an EOS, a stop string or the limit do not count.

    Attributes:
        rounds: Forward passes of the target after prefill.
        drafted: Draft tokens that were verified, in all branches, without padding and score-only
            nodes.
        from_drafter: For each token, whether it was an accepted draft token or else a bonus token.
        offered_by_depth: How often depth 1, 2, ... was reached and had a draft token.
        accepted_by_depth: How often a draft token was accepted at that depth.
        drafter: Whatever else the drafter reports.
        reused_tokens: Prompt tokens that the target did not read, since an earlier request had.
    """

    rounds: int
    drafted: int
    from_drafter: list[bool]
    offered_by_depth: list[int]
    accepted_by_depth: list[int]
    drafter: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    reused_tokens: int = dataclasses.field(default=0, compare=False)

    @classmethod
    def from_log(
        cls, log: np.ndarray, drafter: Mapping[str, Any], reused_tokens: int = 0
    ) -> "Stats":
        depth, offered, accepted, drafted = log.T
        offered_by_depth = np.bincount(depth[offered > 0])
        accepted_by_depth = np.bincount(depth[accepted > 0], minlength=len(offered_by_depth))
        return cls(
            rounds=int((depth == 0).sum()),
            drafted=int(drafted.sum()),
            from_drafter=(accepted > 0).tolist(),
            offered_by_depth=offered_by_depth.tolist(),
            accepted_by_depth=accepted_by_depth.tolist(),
            drafter=drafter,
            reused_tokens=reused_tokens,
        )

    @classmethod
    def pooled(cls, parts: Sequence["Stats"]) -> "Stats":
        """The counts of several answers together."""

        def total(rows: list[list[int]]) -> list[int]:
            return [sum(counts) for counts in itertools.zip_longest(*rows, fillvalue=0)]

        return cls(
            rounds=sum(part.rounds for part in parts),
            drafted=sum(part.drafted for part in parts),
            from_drafter=[flag for part in parts for flag in part.from_drafter],
            offered_by_depth=total([part.offered_by_depth for part in parts]),
            accepted_by_depth=total([part.accepted_by_depth for part in parts]),
            reused_tokens=sum(part.reused_tokens for part in parts),
        )

    @property
    def accepted(self) -> int:
        """How many of the answer's tokens were draft tokens."""
        return sum(self.from_drafter)

    @property
    def tokens_per_round(self) -> float | None:
        """Tokens per pass of the target, the bonus token included. None before the first round."""
        return len(self.from_drafter) / self.rounds if self.rounds else None

    @property
    def acceptance_length(self) -> float | None:
        """The mean acceptance length, which papers call tau. It equals `tokens_per_round`."""
        return self.tokens_per_round

    @property
    def acceptance_rate(self) -> float | None:
        """The share of positions with a draft token that accepted one, which papers call alpha.

        It is None if nothing was drafted. It is not `accepted / drafted`, which also counts the
        draft tokens behind a rejected one.
        """
        return self.accepted / sum(self.offered_by_depth) if self.offered_by_depth else None

    @property
    def acceptance_by_depth(self) -> list[float]:
        """The acceptance rate at depth 1, 2, ..., given that the depth was reached."""
        pairs = zip(self.accepted_by_depth, self.offered_by_depth, strict=True)
        return [accepted / offered for accepted, offered in pairs]

    def to_dict(self) -> dict[str, Any]:
        """The counts and rates as JSON values, with the drafter's scalars."""
        rates = ("accepted", "tokens_per_round", "acceptance_rate", "acceptance_by_depth")
        scalars = {name: value for name, value in self.drafter.items() if np.ndim(value) == 0}
        return vars(self) | {name: getattr(self, name) for name in rates} | {"drafter": scalars}
