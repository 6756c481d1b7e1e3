"""What notebooks show, read back with an HTML parser."""

import dataclasses
import json
import pickle
import re
import sys
import types
from html.parser import HTMLParser

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

import specdec
from specdec import analysis, drafters
from specdec.analysis.bench.intervals import Interval
from specdec.analysis.tuner.simulation import Prediction
from specdec.contracts import ModelInfo
from specdec.decoding.statistics import Stats
from specdec.display import side_by_side
from specdec.runtime.rounds import Round
from specdec.text import markup
from specdec.text.tokenizer import Tokenizer

HOSTILE = "<img src=x onerror=alert(1)>\"'&amp; </div><script>$x$\x1b[2J\u202e"
SHOWN = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
EOS = 0
PIECES = [b"", b"a", HOSTILE.encode(), b"\xe2", b"\x82", b"\xac", b" b", b"\n"]
EURO = [3, 4, 5]
OUR_TAGS = {"div", "span", "b", "table", "thead", "tbody", "tr", "th", "td"}
NEXT = drafters.Function(lambda tokens, count: (tokens[count - 1][None] + 1) % len(PIECES), 1)


class Bytes(Tokenizer):
    """Decodes to `PIECES`, and encodes every text alike."""

    def __init__(self):
        names = ["<eos>", "a", HOSTILE, *"âĤ¬", " b", "\n"]  # The bytes of €, in their alphabet.
        vocabulary = {name: i for i, name in enumerate(names)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        backend.add_special_tokens(["<eos>"])
        backend.decoder = tokenizers.decoders.ByteLevel()
        super().__init__(backend)

    def encode(self, text):
        return [1, 2]


@specdec.pytree
class Cycle(specdec.testing.TableModel):
    info: ModelInfo = specdec.static(default=ModelInfo(HOSTILE, Bytes()))


@pytest.fixture(scope="module")
def model():
    """Writes the pieces in their order, again and again."""
    return Cycle(jnp.asarray(9 * np.roll(np.eye(len(PIECES)), 1, 1)[None]))


class Page(HTMLParser):
    """Fails on a tag or an attribute that specdec does not write."""

    def __init__(self, shown):
        super().__init__()
        self.styles, self.texts = [], []
        source = shown._repr_html_()
        assert "mathjax_ignore" in source.partition(">")[0]
        self.feed(source)
        assert not self.styles

    def handle_starttag(self, tag, attributes):
        assert tag in OUR_TAGS and dict(attributes).keys() <= {"class", "style", "title"}
        self.styles.append(dict(attributes).get("style", ""))

    def handle_endtag(self, tag):
        self.styles.pop()

    def handle_data(self, data):
        self.texts.append((data, self.styles[-1]))

    @property
    def text(self):
        return "".join(text for text, _ in self.texts)

    def of_kind(self, kind):
        """Without the legend's."""
        return [text for text, style in self.texts if kind in style and "inline-block" not in style]

    def places(self):
        found = ((text, re.match(r"grid-area:(\d+)/(\d+);", style)) for text, style in self.texts)
        return {(int(place[1]) - 1, int(place[2]) - 1): text for text, place in found if place}


def answer(tokens, accepted, text=None, tokenizer=Bytes(), **reports):  # noqa: B008
    stats = Stats(accepted.count(False), 0, accepted, [], [], reports)
    text = Bytes().decode(tokens) if text is None else text
    return specdec.Result(text, tokens, [1], [0.0] * len(tokens), "eos", 7, True, stats, tokenizer)


def test_tokens_are_coloured_by_origin_and_stay_text():
    page = Page(answer([2, 6, 7, 2, EOS], [True, True, False, False, False]))
    assert page.of_kind(markup.ACCEPTED) == [SHOWN, " b"]
    assert page.of_kind(markup.OWN) == ["↵\n", SHOWN, "⟨0⟩"]
    assert "drafted and accepted" in page.text and "written by the target" in page.text
    assert "LOSSY" not in page.text
    assert "LOSSY" in Page(dataclasses.replace(answer([], []), exact=False)).text


def test_a_character_of_several_tokens_is_shown_once():
    page = Page(answer([*EURO, *EURO, 3], [True, True, True, True, False, False, False]))
    kinds = (markup.ACCEPTED, markup.MIXED, markup.OWN)
    assert [page.of_kind(kind) for kind in kinds] == [["€"], ["€"], ["\ufffd"]]


def test_a_stop_string_is_not_shown():
    assert Page(answer([1, 6, 1], [False] * 3, "a ")).of_kind(markup.OWN) == ["a", " ", "⟨1⟩"]


def test_the_tokenizer_is_no_part_of_a_results_value():
    result, bare = answer([2], [False]), answer([2], [False], tokenizer=None)
    assert result == bare and repr(result) == repr(bare)
    assert json.dumps(result.to_dict()) == json.dumps(bare.to_dict())
    assert dataclasses.asdict(result) == dataclasses.asdict(bare)
    restored = pickle.loads(pickle.dumps(result))
    assert restored == result and SHOWN in Page(restored).text
    assert Page(restored).of_kind(markup.OWN) == [" 2 "]


def test_a_round_gives_each_branch_its_own_rows():
    step = Round([2, 3, 6, 1, 4], [-1, -1, 0, 0, 1], [1, 4], [3, 4, 5], None, Bytes(), [2])
    page = Page(step)
    assert page.places() == {
        (0, 0): f"…{SHOWN}",
        (0, 2): SHOWN,
        (0, 4): " b",
        (1, 4): "a",
        (2, 2): "⟨3⟩",
        (2, 4): "⟨4⟩",
        (2, 6): "€",
    }
    assert page.of_kind(markup.ACCEPTED) == ["⟨3⟩", "⟨4⟩"] and page.of_kind(markup.OWN) == ["€"]


def test_the_deepest_chain_is_drawn():
    step = Round([1] * 1024, list(range(-1, 1023)), [], [2], None, None, [5])
    assert Page(step).places()[0, 2048] == "1"


def test_a_trajectory_puts_each_guess_under_its_place():
    record = {"starts": [0, 1, 4], "trajectory": [[6, 6, 2, 2], [6, 2, 2, 2], [2, 1, 1, 1]]}
    result = answer([1, 6, 2, 1, 1], [False, True, True, False, False], **record)
    page = Page(specdec.display.trajectory(result))
    rows = [[page.places().get((row, column)) for column in range(1, 6)] for row in range(4)]
    assert rows == [
        ["a", " b", SHOWN, "a", "a"],
        ["a", " b", SHOWN, SHOWN, None],
        [None, " b", SHOWN, "a", SHOWN],
        [None, None, None, None, "a"],
    ]
    assert page.of_kind(markup.EARLY) == page.of_kind(markup.ACCEPTED) == [" b", SHOWN]
    with pytest.raises(specdec.SpecdecError, match="record=True"):
        specdec.display.trajectory(answer([1], [False]))


def use_ipython(monkeypatch, display):
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))


def test_a_race_is_drawn_as_it_goes_with_one_fresh_seed(model, monkeypatch):
    frames = []
    use_ipython(monkeypatch, lambda *_, **__: types.SimpleNamespace(update=frames.append))
    hot = specdec.Sampling(temperature=2)
    plain, fast = specdec.display.race(
        model, HOSTILE, drafter=NEXT, sampling=hot, max_new_tokens=40
    )
    assert plain.tokens == fast.tokens and plain.stats.accepted == 0 < fast.stats.accepted
    first, last = Page(frames[0]).text, Page(frames[-1]).text
    assert f"Prompt: {SHOWN}" in first and "40 tokens" not in first and "Speed-up" not in first
    assert last.count("40 tokens") == 2 and "The tokens are the same." in last
    assert last.count(SHOWN) == 1 + 2 * fast.tokens.count(2)


def test_a_race_outside_a_notebook_points_to_the_demo(model, monkeypatch):
    use_ipython(monkeypatch, lambda *_, **__: None)
    for _ in range(2):
        with pytest.raises(specdec.SpecdecError, match="specdec demo"):
            specdec.display.race(model, [1], drafter=NEXT)
        monkeypatch.setitem(sys.modules, "IPython.display", None)


def test_the_side_with_less_time_plays_and_drawing_costs_neither(model, monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    frozen = types.SimpleNamespace(perf_counter=lambda: clock.now, process_time=lambda: 0)
    monkeypatch.setattr(specdec.clock, "time", frozen)
    race = side_by_side.Race(model, [1], None, max_new_tokens=4)
    for side, cost in zip(race.sides, (1, 3), strict=True):

        def advance(rounds, advance=side.job.advance, cost=cost):
            advance(rounds)
            clock.now += cost

        side.job.advance = advance
    order = ""
    for side in race.turns():
        order += side.title[0]
        clock.now += 100
    assert order == "PSPPPSSS" and (race.plain.seconds, race.fast.seconds) == (4, 12)


def test_the_reports_show_the_figures_that_they_print(model):
    report = analysis.benchmark(model, {HOSTILE: NEXT}, [[1]], max_new_tokens=20)
    setups = dict.fromkeys(report.overall, analysis.Setup(HOSTILE))
    tuning = analysis.Tuning(setups, {HOSTILE: 1.25}, 9, report)
    speedup = report.overall[HOSTILE].speedup
    predictions = [Prediction(Interval(1.0), 1.0), Prediction(speedup, 1.5)]
    estimate = analysis.Estimate(0.5, 0.1, 0.1, [1.0, 1.1], predictions, 1, 10, 10)
    for shown in (report, tuning, estimate):
        cells = [text for text, style in Page(shown).texts if "text-align" in style]
        assert f"{speedup:.2f}" in cells and f"{speedup:.2f}" in str(shown)
        assert shown is estimate or SHOWN in cells
