import collections
import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from specdec.contracts import Context, History, Model, ModelInfo
from specdec.drafters.common.corpus_index import CorpusIndex
from specdec.drafters.corpus import Corpus
from specdec.errors import SpecdecError
from specdec.text.tokenizer import Tokenizer

ROWS, CAPACITY = 128, 10


class Vocabulary(Model):
    """All that an index asks of a model."""

    vocab_size = init_cache = extend = commit = None

    def __init__(self, size, words=""):
        self.vocab_size = size
        if words:
            ids = {word: number for number, word in enumerate(words.split())}
            backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids))
            backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
            self.info = ModelInfo(tokenizer=Tokenizer(backend))


WORDS = Vocabulary(3, "red green blue")


@jax.jit
def _propose(drafter, history):
    context = Context(history, history.length, history.length, None, None, None, None)
    return drafter.propose(None, context)[0]


def propose(drafter, texts):
    tokens = np.array([text + [1] * (CAPACITY - len(text)) for text in texts], np.int32)
    history = History(jnp.asarray(tokens), jnp.array([len(text) for text in texts]))
    return jax.device_get(_propose(drafter, history))


def brute_force(documents, text, drafter):
    followers = collections.defaultdict(collections.Counter)
    for document in documents:
        for end, token in enumerate(document):
            for length in range(drafter.min_match, end + 1):
                followers[tuple(document[end - length : end])][token] += 1
    guesses, chances = [], []
    ending = tuple(text[-drafter.max_match :])
    match = next((ending[i:] for i in range(len(ending)) if ending[i:] in followers), None)
    while len(guesses) < drafter.length and match in followers:
        counts = followers[match]
        guesses.append(min(counts, key=lambda token: (-counts[token], token)))
        chances.append(counts[guesses[-1]] / (counts.total() + 8 / len(match)))
        match += (guesses[-1],)
    return guesses, np.cumprod(chances)


@pytest.mark.parametrize(
    ("alphabet", "min_match"), [([0, 1], 1), ([0, 1, 255, 256], 3), ([*range(7), 65536, 99999], 2)]
)
def test_proposals_equal_brute_force_counts(alphabet, min_match):
    random = np.random.default_rng(0)
    documents = [random.choice(alphabet, n).tolist() for n in (1, 2, 40, 3, 64, 9, 1)]
    index = CorpusIndex.build(documents, Vocabulary(100_000))
    drafter = Corpus(index, length=4, min_match=min_match, max_match=5, probes=len(index))
    texts = [random.choice([*alphabet, 9], 1 + n % CAPACITY).tolist() for n in range(ROWS)]
    texts[:14] = [d[-CAPACITY:] for d in documents] + [d[:-2][-6:] or d for d in documents]
    proposal = propose(drafter, texts)
    assert proposal.is_chain and {0, 4} <= set(proposal.count.tolist())
    for row, text in enumerate(texts):
        guesses, chances = brute_force(documents, text, drafter)
        assert proposal.tokens[row, : proposal.count[row]].tolist() == guesses, text
        np.testing.assert_allclose(proposal.chances[row, : len(guesses)], chances, rtol=1e-5)


def test_few_probes_find_a_frequent_token_and_stop_at_the_documents_end():
    documents = [[first, token] for first in (100, 101) for token in range(60)]
    documents += [[100, 37]] * 21 + [[101, 59]] * 21
    drafter = Corpus(CorpusIndex.build(documents, Vocabulary(102)), min_match=1, probes=4)
    proposal = propose(drafter, [[100], [101]])
    assert proposal.count.tolist() == [1, 1]
    assert proposal.tokens[:, 0].tolist() == [37, 59]


def test_files_become_documents(tmp_path):
    (tmp_path / "a.txt").write_text("red green\nblue\n", "utf-16")
    (tmp_path / "b.jsonl").write_text('{"text": "blue"}\n{"text": ""}\n{"text": "green red"}')
    index = CorpusIndex.from_files(sorted(tmp_path.iterdir()), WORDS)
    assert index.tokens.tolist() == [0, 1, 2, -1, 2, -1, 1, 0, -1]


def test_a_long_text_is_cut_between_words():
    index = CorpusIndex.build(["red green blue " * 10_000], WORDS)
    assert index.tokens.tolist() == [0, 1, 2] * 10_000 + [-1]


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ("red", "must be a list"),
        ([[], []], "corpus is empty"),
        (["red"], "no tokenizer"),
        ([[0], [3]], "Document 2 .* has 3"),
        ([[-1]], "has -1"),
        ([[0.5]], "token ids"),
        ([0, 1], "token ids"),
    ],
)
def test_bad_documents_are_refused(documents, message):
    with pytest.raises(SpecdecError, match=message):
        CorpusIndex.build(documents, Vocabulary(3))


@pytest.fixture
def index():
    return CorpusIndex.build(["red green blue green"], WORDS)


def test_bad_settings_are_refused(index):
    for name, value in [("length", 0), ("min_match", 17), ("probes", 2.5), ("index", "a.index")]:
        with pytest.raises(SpecdecError, match=name):
            dataclasses.replace(Corpus(index), **{name: value})


def test_another_vocabulary_is_refused(index):
    Corpus(index).check(Vocabulary(8, "red green blue"))
    with pytest.raises(SpecdecError, match="another tokenizer"):
        Corpus(index).check(Vocabulary(3, "green red blue"))
    with pytest.raises(SpecdecError, match="beyond the target's vocabulary"):
        Corpus(index).check(Vocabulary(2))


def test_saving_replaces_an_index_and_nothing_else(index, tmp_path):
    path, notes = tmp_path / "index", tmp_path / "notes"
    CorpusIndex.build(["red"], WORDS).save(path)
    index.save(path)
    loaded = CorpusIndex.load(path)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, index))
    notes.write_text('About "specdec-corpus-index"')
    with pytest.raises(SpecdecError, match="not a corpus index"):
        index.save(notes)
    assert notes.read_text() == 'About "specdec-corpus-index"'


def test_a_failed_save_keeps_the_old_index(index, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    index.save(tmp_path / "index")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(SpecdecError, match="No space"):
        CorpusIndex.build(["red"], WORDS).save(tmp_path / "index")
    assert os.listdir(tmp_path) == ["index"]
    assert len(CorpusIndex.load(tmp_path / "index")) == len(index)


def test_damaged_foreign_and_newer_files_are_explained(index, tmp_path):
    path = tmp_path / "index"
    with pytest.raises(SpecdecError, match="Cannot read"):
        CorpusIndex.load(path)
    index.save(path)
    saved = path.read_bytes()
    for content, message in [
        (saved[:-4], "damaged"),
        (saved[:-8] + b"\2" + saved[-7:], "damaged"),
        (saved.replace(b'"version":"1"', b'"version":"2"'), "version '2'"),
        (safetensors.numpy.save({"tokens": np.zeros(2)}), "not a corpus index"),
        (b"", "not a corpus index"),
    ]:
        path.write_bytes(content)
        with pytest.raises(SpecdecError, match=message):
            CorpusIndex.load(path)
