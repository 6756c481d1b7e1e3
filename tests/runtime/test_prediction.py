"""Drafting from a prediction, and turning drafting off."""

import pytest

import specdec
from specdec import Sampling, SpecdecError
from specdec.processors import JsonSchema
from specdec.runtime.prediction import Prediction
from tests.drafters.table import DRAFTERS, NEED_A_TRANSFORMER
from tests.processors.tiny import SCHEMA, TABLE, with_text
from tests.scripts import run

OLD = list(range(100, 400))


def rounds_for(answer, predicted):
    prediction, done, rounds = Prediction(predicted), 0, 0
    while done < len(answer):
        for token in prediction.draft(answer[:done])[:31]:
            if answer[done : done + 1] != [token]:
                break
            done += 1
        done, rounds = done + 1, rounds + 1
    return rounds


@pytest.mark.parametrize(
    ("answer", "new"),
    [
        ([*OLD[:150], 1, 2, 3, *OLD[150:]], 3),
        (OLD[:100] + OLD[140:], 0),
        ([1, 2, *OLD[200:], *OLD[:200]], 2),
    ],
    ids=["inserted", "deleted", "moved"],
)
def test_the_place_is_found_again_after_an_edit(answer, new):
    assert rounds_for(OLD, OLD) == 10
    assert rounds_for(answer, OLD) <= 10 + new + 5


def test_of_equal_passages_the_one_in_turn_is_followed():
    repeated = [token for end in range(5) for token in (*OLD[:70], end)]
    assert rounds_for(repeated, repeated) == 1 + -(-(len(repeated) - 12) // 32)


def _marked(name):
    return pytest.param(
        name, marks=pytest.mark.slow if name in ("auto", "self") else pytest.mark.matrix
    )


@pytest.mark.parametrize("name", [None, *map(_marked, DRAFTERS)])
def test_tokens_are_plain_decodings_in_fewer_rounds(name, target):
    model = with_text(target) if name in NEED_A_TRANSFORMER else TABLE
    prompts, drafter = [[1, 2, 3]] * 4, name and DRAFTERS[name](model, model)
    options = dict(sampling=Sampling(20.0), seed=[5] * 4, max_new_tokens=50, eos_ids=())
    tokens = run(model, prompts, **options)[0].tokens
    options |= {
        "prediction": [tokens, [*tokens[:20], 7, 7, *tokens[23:]], None, None],
        "speculate": [True, True, True, False],
    }
    right, edited, usual, off = results = run(model, prompts, drafter=drafter, **options)
    assert [result.tokens for result in results] == [tokens] * 4
    assert right.stats.rounds == 3
    assert edited.stats.rounds <= 11
    assert (off.stats.drafted, off.stats.rounds) == (0, 50)
    if name in ("draft", "self"):
        assert usual.stats.accepted > 0


@pytest.mark.slow
def test_a_text_is_predicted_under_a_constraint():
    options = dict(processors=[JsonSchema(SCHEMA)], max_new_tokens=50)
    plain = specdec.generate(TABLE, [1, 2], **options)
    result = [*specdec.stream(TABLE, [1, 2], prediction=plain.text, **options)][-1].result
    assert result.tokens == plain.tokens
    assert result.stats.rounds < plain.stats.rounds / 3


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"prediction": 3}, "a string or a list"),
        ({"prediction": [32]}, "from 0 to 31"),
        ({"prediction": ["a", "b"]}, "2 entries for 1"),
        ({"prediction": "a" * 10**6}, "characters"),
        ({"prediction": "a", "speculate": False}, "needs speculate=True"),
        ({"speculate": "no"}, "speculate"),
    ],
)
def test_bad_options_are_refused(options, complaint, target):
    with pytest.raises(SpecdecError, match=complaint):
        specdec.generate(with_text(target), [1], **options)
