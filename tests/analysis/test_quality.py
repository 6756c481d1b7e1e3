import numpy as np
import pytest

from specdec import training
from specdec.analysis import quality
from specdec.training.repetition import is_repetitive
from tests.models.passes import full_pass
from tests.training import tiny


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("select COUNT( * ) from t where a>='Bo b';", True),
        ('Here:\n```sql\nSELECT count(*) FROM t WHERE a >= "Bo b"\n```', True),
        ("SELECT count(*) FROM t WHERE a >= 'bo b'", False),
        ("SELECT count(*) FROM t WHERE a > 'Bo b'", False),
        ("", False),
    ],
)
def test_sql(text, same):
    assert quality.same_sql(text, "SELECT count(*) FROM t WHERE a  >=  'Bo b'") is same


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("3 boxes cost $1,200.00.", True),
        ("#### 1200\nQuestion 2", True),
        ("pages 5-1200", True),
        ("It is -1200", False),
        ("1200, or 12", False),
        ("No idea", False),
    ],
)
def test_numbers(text, same):
    assert quality.same_number(text, "3 * 400 = 1200\n#### 1,200") is same


def test_repetition_and_diversity():
    assert is_repetitive([1, 2] + [7] * 10) and not is_repetitive([1, 2] + [7] * 9)
    assert is_repetitive([9] + [1, 2, 3, 4, 5] * 3) and not is_repetitive([1, 2, 3, 4, 5] * 2 + [1])
    assert quality.distinct([[1, 2, 1, 2], [2, 3], []]) == 3 / 4


def test_perplexity_covers_only_the_answers_across_chunks():
    model = tiny.model(max_context=128)
    texts = np.random.default_rng(0).integers(0, 32, (2, 80))
    examples = [
        training.Example(texts[0, :60], texts[0, 60:]),
        training.Example(texts[1, :1], texts[1, 1:4]),
    ]
    after = tiny.log_softmax(full_pass(model, texts))
    chosen = [*after[0, range(59, 79), texts[0, 60:]], *after[1, range(3), texts[1, 1:4]]]
    assert quality.perplexity(model, examples) == pytest.approx(np.exp(-np.mean(chosen)), rel=1e-4)
