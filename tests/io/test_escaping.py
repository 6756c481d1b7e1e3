import pytest

from specdec.io.escaping import for_csv, for_terminal


def test_controls_become_visible_whole_or_piece_by_piece():
    text = "a\x1b[2J\x9b\r\x07\u202e\ud800\n\té👩\u200d🔬"
    expected = "a\\x1b[2J\\x9b\\r\\x07\\u202e\\ud800\n\té👩\u200d🔬"
    assert for_terminal(text) == "".join(map(for_terminal, text)) == expected


@pytest.mark.parametrize("cell", ["=1+1", "+1", "-1+2", "@SUM(A1)", "  =1", "\tx", "\r=1", "＝1"])
def test_formulas_are_guarded(cell):
    assert for_csv(cell) == "'" + cell


@pytest.mark.parametrize("cell", ["", "a=1", " indented", "1-1"])
def test_other_cells_are_unchanged(cell):
    assert for_csv(cell) == cell
