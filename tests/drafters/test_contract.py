"""One table of drafters, one set of checks."""

import dataclasses

import numpy as np
import pytest

from specdec import Drafter, Proposal, Sampling, SpecdecError, drafters, early_exit, pytree, rounds
from specdec.drafters import lengths
from specdec.models import random_transformer
from specdec.testing import TableModel, check_drafter
from tests.drafters.table import DRAFTERS, NEED_A_TRANSFORMER
from tests.scripts import assert_same, random_prompts, random_sampling, run

SLOW = {"fallback", *NEED_A_TRANSFORMER}
OPTIMIZED = {"draft", "tree", "merge", "block"}


def case(name, *values, slow=False, optimized=False):
    marks = [pytest.mark.slow] * (slow or name in SLOW) + [pytest.mark.optimized] * optimized
    return pytest.param(name, *values, marks=marks)


def test_the_table_has_every_drafter(target, draft):
    public = [getattr(module, name) for module in (drafters, early_exit) for name in module.__all__]
    classes = {each for each in public if isinstance(each, type) and issubclass(each, Drafter)}
    listed = {type(make(target, draft)) for make in DRAFTERS.values()}
    # Plain decoding is what the others are compared with.
    assert classes - listed == {drafters.Plain}


@pytest.mark.parametrize(
    "name", [case(name) for name in DRAFTERS if name not in NEED_A_TRANSFORMER]
)
@pytest.mark.slow
def test_the_contract_check_passes(name):
    stats = check_drafter(lambda target: DRAFTERS[name](target, target))
    assert stats.tokens_per_round > 1.5


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        case(name, backend, slow=backend == "xla", optimized=name in OPTIMIZED)
        for backend in ("native", "xla")
        for name in DRAFTERS
    ],
)
def test_tokens_are_plain_decodings_on_a_transformer(name, backend, target, draft):
    if backend == "xla":  # What accelerators use.
        target = random_transformer(target.config, native=False)
        draft = random_transformer(draft.config, native=False, quantize="int4")
    drafter, accepted = DRAFTERS[name](target, draft), 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        prompts = random_prompts(rng)
        options = dict(sampling=random_sampling(rng), seed=seed, max_new_tokens=40)
        results = run(target, prompts, drafter=drafter, **options)
        assert_same(results, run(target, prompts, **options), native=backend == "native")
        accepted += sum(result.stats.accepted for result in results)
        # Draft tokens do not depend on the batch either, unless its rows teach each other.
        alone = run(target, prompts[2], drafter=drafter, **options | {"seed": results[2].seed})
        assert alone.stats == results[2].stats or name in ("memory", "auto")
    assert accepted > 0


@pytree
class Counting(drafters.Lookup):
    """Counts on, with the faults that a test asks for."""

    offset: int = 1
    until: int = 1000
    modulus: int = 6
    by_row: int = 0

    def propose(self, state, context):
        history = context.history
        skew = (history.length > self.until) + self.by_row * np.arange(len(history.length))
        tokens = history.last(1) + self.offset + skew[:, None] + np.arange(self.length)
        return Proposal.chain(tokens % self.modulus), state


@pytest.mark.parametrize(
    ("drafter", "complaint"),
    [
        (Counting(offset=0), "draft tokens were accepted"),
        (Counting(until=30), "out of step"),
        (Counting(modulus=99, offset=30), "outside the vocabulary"),
        (Counting(by_row=1), "place in the batch"),
    ],
)
def test_the_check_finds_what_verification_hides(drafter, complaint):
    check_drafter(Counting())
    with pytest.raises(AssertionError, match=complaint):
        check_drafter(drafter, min_acceptance=0.3)


def test_the_check_finds_a_state_that_changes_shape():
    @pytree
    class Growing(Counting):
        def observe(self, state, context, review):
            return review.accepted

    with pytest.raises(AssertionError, match="observe changed the state"):
        check_drafter(Growing())


def test_a_proposal_of_the_wrong_size_is_named():
    @pytree
    class Short(Counting):
        slots = 9

    with pytest.raises(SpecdecError, match=r"Short has 9 slots.*tokens"):
        run(TableModel.repetitive(), [1], drafter=Short())


@pytest.mark.parametrize(
    "make",
    [
        lambda model: drafters.DraftModel(model, length=0),
        lambda model: drafters.DraftModel(model, length=10**6),
        lambda model: drafters.DraftModel(model, 1000, drafters.DraftModel(model, 1000)),
        lambda model: drafters.DraftModel("gpt2"),
        lambda model: drafters.DraftModel(model, drafter=model),
        lambda model: drafters.DraftModel(model, rule="confidence"),
        lambda model: drafters.DraftTree(model, nodes=-1),
        lambda model: drafters.DraftTree(model, branching=33),
        lambda model: drafters.Jacobi(2.5),
        lambda model: drafters.Lookahead(window=500, ngram=9),
        lambda model: drafters.Lookup(min_match=0),
        lambda model: drafters.Recycling(table=np.zeros((5, 8), np.int32)).check(model),
        lambda model: drafters.Merge([]),
        lambda model: drafters.Merge([drafters.Lookup]),
        lambda model: drafters.Fallback([drafters.Lookup()], enough=-1),
        lambda model: drafters.Costs([1, float("nan")]),
        lambda model: drafters.auto(model, batch_size=0),
        lambda model: lengths.Confidence(1.5),
        lambda model: lengths.CostAware(None),
    ],
)
def test_impossible_settings_are_refused(make, target):
    with pytest.raises(SpecdecError):
        make(target)


@pytest.mark.parametrize("name", [case(name) for name in ("medusa", "eagle", "eagle3", "block")])
def test_a_head_drafts_under_the_repetition_penalty(name, target, draft):
    drafter = dataclasses.replace(DRAFTERS[name](target, draft), branching=1, beam=1, nodes=3)

    def repeats(penalty):
        """How many draft tokens occur in the text or earlier in their chain."""
        options = dict(drafter=drafter, sampling=Sampling(repetition_penalty=penalty), eager=False)
        found = 0
        for prompt in np.random.default_rng(0).integers(0, 32, (8, 8)).tolist():
            guesses = next(rounds(target, prompt, **options)).guesses
            assert len(guesses) == 3
            found += sum(token in prompt + guesses[:i] for i, token in enumerate(guesses))
        return found

    assert repeats(1e6) == 0 < repeats(1.0)
