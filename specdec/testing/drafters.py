"""The contract check for drafters."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from specdec.api import generate
from specdec.contracts import (
    ROOT,
    Context,
    Drafter,
    DrafterWrapper,
    Model,
    Proposal,
    Review,
    Sampling,
    State,
    Verifier,
)
from specdec.decoding.decode import check_plugin
from specdec.decoding.rounds import check_shapes
from specdec.decoding.statistics import Stats
from specdec.errors import check_type
from specdec.ops.reductions import at_token
from specdec.prompting.inputs import Prompt, as_list
from specdec.pytrees import pytree
from specdec.results import Result
from specdec.testing.assertions import require, require_same_layout
from specdec.testing.toys import TableModel
from specdec.verifiers import Rejection

_FAULTS = {
    "count": "a count outside 0..slots",
    "tokens": "a live token outside the vocabulary",
    "parents": "a live node whose parent is neither -1 nor an earlier slot",
    "log_probs": "log_probs that do not sum to 1, or that rule out their own token",
}


def check_drafter(
    drafter: Drafter | Callable[[Model], Drafter],
    target: Model | None = None,
    prompts: Prompt | Sequence[Prompt] | None = None,
    *,
    min_acceptance: float = 0.5,
    max_new_tokens: int = 48,
) -> Stats:
    """Raises `AssertionError` unless a drafter keeps its contract and its tokens are accepted.

    Exact verification hides a broken drafter, so equal tokens are not enough. This also checks
    that proposals are well formed, that the state keeps its shapes, that a row does not depend on
    its neighbours or on a reused prefix, and that acceptance holds up in the second half of the
    answers.

    Args:
        drafter: A drafter, or a function that makes one for the target.
        target: By default `TableModel.repetitive()`, which has 32 tokens.
        prompts: Text on which the drafter should do well. By default, the start of that model's.
        min_acceptance: The least share of drafted positions that greedy decoding must accept.
        max_new_tokens: The length of the answers.

    Returns:
        The statistics of the greedy run.
    """
    target = TableModel.repetitive() if target is None else target
    check_type("target", target, Model, "a Model")
    check_type("drafter", drafter, Drafter | Callable, "a Drafter, or a function that makes one")
    if prompts is None:
        prompts = [[i % min(6, target.vocab_size) for i in range(size)] for size in (14, 3, 8)]
    # The repeated prompt takes over a used row, and the first one's cached prefix.
    given = as_list(prompts)[0]
    listed = [*given, given[0]]
    checked = drafter if isinstance(drafter, Drafter) else drafter(target)
    seeds = list(range(len(listed)))

    def run(
        drafter: Drafter | None, sampling: Sampling, order: int = 1, rule: Verifier | None = None
    ) -> list[Result]:
        results = generate(
            target,
            listed[::order],
            drafter=drafter,
            verifier=rule,
            sampling=sampling,
            max_new_tokens=max_new_tokens,
            seed=seeds[::order],
            eos_ids=(),
            batch_size=2,
        )[::order]
        for name, fault in _FAULTS.items():
            require(not any(r.stats.drafter.get(name) for r in results), f"It proposed {fault}.")
        return results

    audited = _Audited(checked)
    audited.check(target)
    learns = jax.eval_shape(checked.init_shared, target) is not None
    for sampling in (Sampling(temperature=0.8, top_p=0.95, repetition_penalty=1.1), Sampling()):
        results = run(audited, sampling)
        for own, plain in zip(results, run(None, sampling), strict=True):
            require(own.tokens == plain.tokens, f"The output is not plain's under {sampling}.")
        require(
            learns or [r.stats for r in run(audited, sampling, -1)] == [r.stats for r in results],
            "A row's draft tokens depend on its place in the batch, or on a reused prefix.",
        )

    # Only a rejection rule asks a drafter for its distributions.
    run(audited, Sampling(temperature=0.8), rule=Rejection())

    results = results[: len(given)]
    stats = Stats.pooled([result.stats for result in results])
    require(stats.drafted > 0, "It never proposed anything.")
    rate = stats.acceptance_rate or 0.0
    require(
        rate >= min_acceptance,
        f"Only {rate:.0%} of its draft tokens were accepted, not {min_acceptance:.0%}. Look for "
        "an offset of one, or watch it with specdec.rounds.",
    )
    halves = [np.array_split(result.stats.from_drafter, 2) for result in results]
    early, late = (np.concatenate(half).mean() for half in zip(*halves, strict=True))
    require(
        late >= early / 2,
        f"It supplied {early:.0%} of the early tokens but {late:.0%} of the late ones. Its state "
        "probably falls out of step with the history.",
    )
    return dataclasses.replace(stats, drafter={})


@pytree
class _Audited(DrafterWrapper):
    """Passes everything through, and reports the faults that the loop would quietly mend."""

    def check(self, target: Model) -> None:
        check_plugin("drafter", self.drafter, Drafter, "specdec.drafters.Lookup()")
        self.drafter.check(target)

    def init(self, context: Context) -> State:
        return self.drafter.init(context), dict.fromkeys(_FAULTS, context.room < 0)

    def reuse_prefix(self, state: State, earlier: State, context: Context, length: Any) -> State:
        reused = super().reuse_prefix(state, earlier, context, length)
        require_same_layout("reuse_prefix", "state", state[0], reused[0])
        return reused

    def learn(self, shared: State, context: Context, review: Review) -> State:
        learnt = self.drafter.learn(shared, context, review)
        require_same_layout("learn", "shared state", shared, learnt)
        return learnt

    def read_prompt(self, state: State, context: Context, stop: Any) -> State:
        own = self.drafter.read_prompt(state[0], context, stop)
        require_same_layout("read_prompt", "state", state[0], own)
        return own, state[1]

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        proposal, own = self.drafter.propose(state[0], context)
        require_same_layout("propose", "state", state[0], own)
        check_shapes(self.drafter, proposal, context)
        tokens, parents, live = proposal.tokens, proposal.parents, proposal.live
        found = {
            "count": (proposal.count < 0) | (proposal.count > self.slots),
            "tokens": (live & ((tokens < 0) | (tokens >= context.target.vocab_size))).any(1),
            "parents": (live & ((parents < ROOT) | (parents >= np.arange(self.slots)))).any(1),
            "log_probs": context.room < 0,
        }
        if proposal.log_probs is not None:
            sums_to_one = abs(jax.nn.logsumexp(proposal.log_probs, -1)) < 1e-3
            possible = at_token(proposal.log_probs, tokens) > -np.inf
            found["log_probs"] = (live & ~(sums_to_one & possible)).any(1)
        faults = {name: state[1][name] | (found[name] & (context.room > 0)) for name in _FAULTS}
        return proposal, (own, faults)

    def observe(self, state: State, context: Context, review: Review) -> State:
        own = self.drafter.observe(state[0], context, review)
        require_same_layout("observe", "state", state[0], own)
        return own, state[1]

    def report(self, state: State) -> dict[str, jax.Array]:
        return state[1]
