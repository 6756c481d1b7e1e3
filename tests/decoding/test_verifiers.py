"""Exact verifiers give the target's joint distribution, over several rounds."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import Sampling, SpecdecError, drafters, pytree, verifiers
from specdec.contracts import Noise
from specdec.decoding.decode import make_decoder
from specdec.decoding.verifiers.rejection import draft_probs, draw_from, residual
from specdec.drafters import lengths
from specdec.ops.reductions import first_argmax
from specdec.ops.rows import pick
from specdec.testing import TableModel, check_verifier
from specdec.testing.verifiers import DRAWS, LEVEL, P, Q, p_value

slow = pytest.mark.slow
TOKENS = 5
ONE = Sampling(temperature=1)
R = np.array([[0.2, 0.2, 0.6], [0.5, 0.3, 0.2], [0.1, 0.8, 0.1]])


def model(rows):
    with np.errstate(divide="ignore"):
        return TableModel(np.log(np.broadcast_to(rows, (1, 3, 3)), dtype=np.float32))


def sample(p, drafter, verifier, sampling=ONE):
    """Decodes in the shapes of `check_verifier`, so that the two share compilations."""
    prompts = np.tile([1, 0, 1, 0], (DRAWS, 1))
    options = dict(drafter=drafter, verifier=verifier, sampling=sampling)
    return specdec.decode(model(p), prompts, max_new_tokens=TOKENS, **options)


def fit(decoded, p):
    """The p-value of the first four tokens under the enumerated joint distribution."""
    return p_value(np.asarray(decoded.tokens)[:, :4], np.broadcast_to(p, (3, 3)))


def accepted_at_first(decoded):
    """The mean number of draft tokens that the first round accepted."""
    return np.cumprod(decoded.log[:, :TOKENS, 2], 1).sum(1).mean()


def chain(q=Q, sampling=ONE, threshold=0.0, length=3):
    return drafters.DraftModel(
        model(q), length, sampling=sampling, rule=lengths.Confidence(threshold)
    )


EXACT = [verifiers.Match(), verifiers.Rejection(), verifiers.Block()]
TOP_TWO = np.array([0.375, 0, 0.625])
CASES = {
    "sampled draft": (P, chain(), ONE, P),
    "greedy draft": (P, chain(sampling=Sampling()), ONE, P),
    "hotter draft": (P, chain(sampling=Sampling(temperature=2)), ONE, P),
    "confidence stop": (P, chain(threshold=0.7), ONE, P),
    "top-k": (P[2], chain(Q[2], Sampling(1, top_k=2)), Sampling(1, top_k=2), TOP_TWO),
    "top-p": (P[2], chain(Q[2], Sampling(1, top_p=0.7)), Sampling(1, top_p=0.7), TOP_TWO),
    "impossible token": ([0.5, 0.5, 0], chain([0.1, 0.1, 0.8]), ONE, [0.5, 0.5, 0]),
    "equal models": (P, chain(P), ONE, P),
    "equal but for rounding": (P, chain(P * (1 + 1e-7 * R)), ONE, P),
    "NaN draft": (P, chain(np.nan * Q), ONE, P),
}


@pytest.mark.parametrize("verifier", EXACT, ids=repr)
@pytest.mark.parametrize("case", CASES)
def test_chains_are_exact(case, verifier):
    p, drafter, sampling, expected = CASES[case]
    decoded = sample(p, drafter, verifier, sampling)
    assert fit(decoded, expected) > LEVEL
    assert accepted_at_first(decoded) > 0.05


@pytest.mark.parametrize(
    ("drafter", "verifier"),
    [
        (drafters.DraftModel(model(Q), 3, chain(R, length=2)), verifiers.Rejection()),
        pytest.param(drafters.DraftModel(model(Q), 3, drafters.Jacobi(3)), EXACT[2], marks=slow),
        (drafters.DraftTree(model(Q), 4, 3, 2, 2, rule=lengths.Confidence(0.5)), EXACT[1]),
        (drafters.Merge([drafters.Lookup(2, 2), chain(length=2)]), verifiers.Rejection()),
        (drafters.Jacobi(4), verifiers.Block()),
    ],
    ids=["three models", "jacobi under a draft", "sampled tree", "one-hot tree", "jacobi"],
)
@pytest.mark.slow
def test_compositions_are_exact_under_the_rejection_rules(drafter, verifier):
    decoded = sample(P, drafter, verifier)
    assert fit(decoded, P) > LEVEL
    assert accepted_at_first(decoded) > 0.2


def drafted_from(target, node):
    last = jnp.where(node < 0, target.history.last(1)[:, 0], pick(target.tokens, node))
    return target.sampling.log_probs(jnp.log(Q)[last])


FAULTS = {
    "accepts everything": "accepted an impossible token",
    "softmax residual": "Is the residual a softmax",
    "no residual": "biased.*lack a residual",
    "accepts nothing": "never accepted",
    "accepts padding": "Lookup.*no candidate",
    "unknown token": "outside the vocabulary",
}


@pytree
class Faulty(verifiers.Rejection):
    """Rejection sampling with one of `FAULTS`. Its number is data, so all share a compilation."""

    fault: int
    exact = True

    def verify(self, proposal, target, noise):
        right = super().verify(proposal, target, noise)
        node, p = right.node, jnp.exp(target.log_probs(right.node))
        if proposal.tokens.shape[1] == 0:
            return right

        def ending_at(node):
            return specdec.Outcome(node, target.draw(node, noise.fork(2)))

        excess = jnp.maximum(p - draft_probs(proposal, node + 1, 3), 0)
        outcomes = [
            ending_at(proposal.count - 1),
            specdec.Outcome(node, draw_from(jax.nn.softmax(excess), noise.fork(1))),
            ending_at(node),
            ending_at(jnp.full_like(node, -1)),
            specdec.Outcome(jnp.where(proposal.count == 0, 0, node), right.token),
            specdec.Outcome(node, right.token + 1),
        ]
        return jax.tree.map(lambda *each: jnp.stack(each)[self.fault], *outcomes)


@pytree
class KeyedByPosition(verifiers.Rejection):
    """Wrong: the right rule, given the draft's true distributions, but with the draft's noise."""

    exact = True
    shares_noise = True

    def check(self, drafter):
        if not isinstance(drafter, drafters.DraftModel):
            raise SpecdecError("It knows only the draft model's distributions.")

    def verify(self, proposal, target, noise):
        rows = jnp.zeros_like(proposal.count)
        log_probs = jnp.stack([drafted_from(target, rows + node) for node in (-1, 0, 1)], 1)
        proposal = dataclasses.replace(proposal, log_probs=log_probs)
        fresh = Noise(noise.keys, shared=False).fork(1000 + target.history.length)
        node = super().verify(proposal, target, fresh).node
        q = jnp.exp(drafted_from(target, node)) * (node + 1 < proposal.count)[:, None]
        left = residual(jnp.exp(target.log_probs(node)), q)
        gumbel = noise.gumbel(target.position(node), 3)
        return specdec.Outcome(node, first_argmax(jnp.log(left) + gumbel))


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=slow if i > 1 else ()) for i, name in enumerate(FAULTS)]
)
def test_the_check_names_the_fault(fault):
    with pytest.raises(AssertionError, match=FAULTS[fault]):
        check_verifier(Faulty(list(FAULTS).index(fault)))


def test_the_chi_square_test_finds_a_missing_residual():
    assert fit(sample(P, chain(), Faulty(list(FAULTS).index("no residual"))), P) < LEVEL


def test_the_check_finds_reused_noise():
    with pytest.raises(AssertionError, match=r"biased.*reuse the draft's noise"):
        check_verifier(KeyedByPosition())


@slow
@pytest.mark.parametrize(
    "verifier", [*EXACT, verifiers.MatchGreedy(), verifiers.Threshold()], ids=repr
)
def test_the_check_passes_the_built_in_rules(verifier):
    check_verifier(verifier)


@pytree
class Boastful(verifiers.Lenient):
    exact = True


@pytree
class OwnNoise(verifiers.Match):
    """Has the target's distribution, but not the tokens of plain decoding."""

    exact = True

    def verify(self, proposal, target, noise):
        return super().verify(proposal, target, Noise(~noise.keys))


@slow
@pytest.mark.parametrize(
    ("verifier", "complaint"),
    [(Boastful(0.9), "biased.*accept too much"), (OwnNoise(), "not those of plain")],
    ids=["lossy", "own noise"],
)
def test_the_check_finds_a_false_claim(verifier, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_verifier(verifier)


class AcceptsAll:
    def verify(self, proposal, target, noise):
        return specdec.Outcome(proposal.count - 1, target.draw(proposal.count - 1, noise))


@pytree
class Undeclared(AcceptsAll, specdec.Verifier):
    pass


def test_a_rule_that_does_not_declare_exact_is_lossy_and_gets_a_warning():
    with pytest.warns(UserWarning, match="Undeclared does not declare `exact`"):
        result = specdec.generate(model(P), [0], verifier=Undeclared(), max_new_tokens=2)
    assert result.exact is False


@slow
def test_the_check_takes_an_undeclared_rule_for_an_exact_one():
    with pytest.warns(UserWarning), pytest.raises(AssertionError, match="so it is lossy"):
        check_verifier(Undeclared())


@pytest.mark.parametrize(
    ("bases", "body", "exact", "warns"),
    [
        ((verifiers.Match,), {}, True, False),
        ((verifiers.Match,), {"verify": AcceptsAll.verify}, False, True),
        ((AcceptsAll, verifiers.Rejection), {}, False, True),
        ((verifiers.Rejection,), {"shares_noise": True}, False, True),
        ((Undeclared,), {}, False, True),
        ((Undeclared,), {"exact": True}, True, False),
        ((Undeclared,), {"exact": False}, False, False),
        ((AcceptsAll, specdec.Verifier), {"exact": property(lambda _: True)}, True, False),
    ],
)
def test_only_the_same_rule_inherits_the_claim(bases, body, exact, warns):
    verifier = pytree(type("Mine", bases, body))()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_decoder(model(P), verifier=verifier)
    assert (verifier.exact, bool(caught)) == (exact, warns)


def test_a_residual_without_mass_falls_back_to_p():
    p = jnp.array([[0.25, 0.75]] * 2)
    assert (residual(p, p.at[1, 0].set(jnp.nan)) == p).all()


@pytest.mark.parametrize("verifier", EXACT[1:], ids=repr)
def test_a_uniform_draw_of_zero_accepts_no_impossible_token(verifier, monkeypatch):
    monkeypatch.setattr(Noise, "uniform", lambda self, size: jnp.zeros((len(self.keys), size)))
    options = dict(drafter=chain([0.1, 0.1, 0.8]), verifier=verifier, sampling=ONE)
    # A batch size of its own, so that no earlier compilation is reused.
    decoded = specdec.decode(
        model([0.5, 0.5, 0]), np.zeros((77, 1), int), max_new_tokens=8, **options
    )
    assert set(np.unique(decoded.tokens[:, :8])) == {0, 1}


@pytest.mark.parametrize(("verifier", "ninths"), [(EXACT[1], 10), (EXACT[2], 11)], ids=repr)
def test_block_verification_accepts_eleven_ninths_for_ten(verifier, ninths):
    decoded = sample([1 / 3, 2 / 3, 0], chain([2 / 3, 1 / 3, 0], length=2), verifier)
    assert accepted_at_first(decoded) == pytest.approx(ninths / 9, abs=5 / DRAWS**0.5)


def test_matching_a_greedy_draft_is_plain_sampling_and_accepts_less():
    drafter = drafters.DraftModel(model(P[0]), 1)
    greedy, shared = (sample(P[0], drafter, v) for v in (verifiers.MatchGreedy(), EXACT[0]))
    assert (greedy.tokens == shared.tokens).all()
    assert accepted_at_first(shared) == 1
    assert accepted_at_first(greedy) == pytest.approx(0.5, abs=3 / DRAWS**0.5)


def test_lenience_accepts_by_its_formula_and_is_bounded():
    decoded = sample(P[0], chain(Q[0]), verifiers.Lenient(0.5))
    tolerance = 3 / DRAWS**0.5
    alpha = np.minimum(P[0] / 0.5, Q[0]).sum()
    assert decoded.log[:, 0, 2].mean() == pytest.approx(alpha, abs=tolerance)
    assert (np.bincount(decoded.tokens[:, 0]) / DRAWS < P[0] / 0.5 + tolerance).all()
    assert fit(decoded, P[0]) < LEVEL


@pytest.mark.parametrize(
    ("verifier", "first"),
    [
        (verifiers.Lenient(0.7), 2),
        (verifiers.Lenient(0.9), 1),
        (verifiers.Threshold(0.35), 2),
        (verifiers.Threshold(0.45), 1),
    ],
    ids=repr,
)
def test_lossy_rules_take_a_likely_enough_draft_token_and_say_so(verifier, first):
    drafter = drafters.DraftModel(model([0, 0, 1]), 1)
    result = specdec.generate(
        model(P[0]), [0], drafter=drafter, verifier=verifier, max_new_tokens=2
    )
    assert result.tokens == [first, 1]
    assert not result.exact


def test_block_verification_refuses_a_tree():
    with pytest.raises(SpecdecError, match=r"one chain.*DraftTree"):
        sample(P, drafters.DraftTree(model(Q)), verifiers.Block())
