"""Forward passes of T5 and Whisper: against transformers, on trees, and in any block."""

import dataclasses

import jax
import numpy as np
import pytest

import specdec
from specdec import Nodes, SpecdecError, ops
from specdec.checkpoints.families.t5 import offset_buckets
from specdec.contracts import Source
from tests import encoders
from tests.checkpoints import edit_json
from tests.encoders import END, GERMAN, NO_TIMESTAMPS, START, SUPPRESSED, TRANSCRIBE

pytestmark = pytest.mark.slow

# Longer than the reach of the position bias.
TEXT = [START, GERMAN, TRANSCRIBE, NO_TIMESTAMPS, 5, 61, 8, 77, 3, 90, 54, 7]
TOKENS = [60, 71, 4, 88, 52, 9, 66]
PARENTS = [-1, -1, 0, 1, 1, 4, 2]
PATHS = [[0, 2, 6], [1, 3], [1, 4, 5]]
DEPTHS = [0, 0, 1, 1, 1, 2, 2]
SOURCES = {
    "t5": [list(range(3, 26)), [40, 2]],
    "whisper": [encoders.sound(encoders.WINDOW), encoders.sound(2500, seed=1)],
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        "t5": encoders.write_t5(tmp_path_factory.mktemp("t5")),
        "flan": encoders.write_t5(tmp_path_factory.mktemp("flan"), is_flan=True),
        "whisper": encoders.write_whisper(tmp_path_factory.mktemp("whisper")),
    }


def as_source(rows):
    """The padding is not zero, since it must not count."""
    width = max(map(len, rows))
    values = np.stack([np.pad(row, (0, width - len(row)), constant_values=1) for row in rows])
    return Source(values, np.int32([len(row) for row in rows]))


@jax.jit(static_argnames="step")
def text_and_tree(model, source, step):
    """The logits of `TEXT`, read `step` tokens at a time, and of the tree after it."""
    rows = np.zeros(len(source.length), np.int32)

    def read(carry, tokens):
        done, cache = carry
        scores, cache = model.extend(cache, Nodes.chain(tokens + rows[:, None], done, rows + step))
        return (done + step, model.commit(cache, rows + step)), scores.logits

    cache = model.condition(model.init_cache(len(rows), 32, 16), source)
    (_, cache), text = jax.lax.scan(read, (rows, cache), np.reshape(TEXT, (-1, step)))
    each = (rows[:, None] + values for values in (TOKENS, np.add(DEPTHS, len(TEXT)), PARENTS))
    tree = model.extend(cache, Nodes(*each, rows, rows + len(TOKENS)))[0].logits
    return text.swapaxes(0, 1).reshape(len(rows), len(TEXT), -1), tree


@pytest.mark.parametrize(
    ("family", "native"),
    [("t5", None), ("flan", None), ("flan", False), ("whisper", None), ("whisper", False)],
)
def test_logits_are_those_of_transformers_on_every_branch(folders, family, native):
    model, reference = (
        specdec.load(folders[family], native=native),
        encoders.reference(folders[family]),
    )
    sources = SOURCES.get(family, SOURCES["t5"])
    text, tree = jax.device_get(text_and_tree(model, as_source(sources), len(TEXT)))
    for row, source in enumerate(sources):
        for path in PATHS:
            expected = encoders.reference_logits(
                reference, source, TEXT + [TOKENS[i] for i in path]
            )
            if family == "whisper":
                expected[:, [*SUPPRESSED, START, END, NO_TIMESTAMPS]] = -np.inf
                expected[3, [50, 51]] = -np.inf
            found = np.concatenate([text[row], tree[row, path]])
            np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_bits_are_equal_in_any_block_and_batch(folders, family):
    if not ops.native_available():
        pytest.skip("the native kernels are not available")
    model, sources = specdec.load(folders[family]), SOURCES[family]
    together = text_and_tree(model, as_source(sources), len(TEXT))
    alone = text_and_tree(model, as_source(sources[1:]), 1)
    for whole, part in zip(together, alone, strict=True):
        np.testing.assert_array_equal(whole[1], part[0])


def test_a_draft_with_the_targets_encoder_does_not_run_its_own(folders, tmp_path):
    target, source = specdec.load(folders["whisper"]), as_source(SOURCES["whisper"])
    distilled = encoders.write_whisper(
        tmp_path / "distilled", seed=1, encoder_of=folders["whisper"], decoder_layers=1
    )
    draft = specdec.load(distilled)
    other = specdec.load(encoders.write_whisper(tmp_path / "other", seed=1, decoder_layers=1))

    @jax.jit
    def conditioned(model, source):
        return model.condition(model.init_cache(2, 32, 16), source)

    def reads_encoder(model):
        hollow = dataclasses.replace(model, encoder=jax.tree.map(lambda x: 0 * x, model.encoder))
        return not np.array_equal(
            conditioned(hollow, shared).encoded, conditioned(model, shared).encoded
        )

    shared = dataclasses.replace(source, target_cache=conditioned(target, source))
    assert reads_encoder(other)
    assert not reads_encoder(draft)
    np.testing.assert_array_equal(conditioned(draft, shared).encoded, shared.target_cache.encoded)


@pytest.mark.parametrize("is_two_sided", [True, False])
@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (8, 9)])
def test_offsets_fall_into_the_buckets_of_transformers(buckets, reach, is_two_sided):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = torch.arange(-2 * reach, 2 * reach + 1)
    expected = T5Attention._relative_position_bucket(offsets, is_two_sided, buckets, reach)
    found = np.pad(offset_buckets(buckets, reach, is_two_sided), reach, mode="edge")
    assert found.tolist() == expected.tolist()


def test_the_checkpoints_language_and_task_make_the_prompt(tmp_path):
    def prompt(**settings):
        edit_json(tmp_path / "generation_config.json", **settings)
        return specdec.load(tmp_path).tokens.prompt()

    encoders.write_whisper(tmp_path)
    assert prompt() == [START, START, TRANSCRIBE, NO_TIMESTAMPS]
    forced = [[1, GERMAN], [2, encoders.TRANSLATE]]
    assert prompt(forced_decoder_ids=forced) == [START, GERMAN, encoders.TRANSLATE, NO_TIMESTAMPS]
    assert prompt(language="English") == [START, encoders.ENGLISH, TRANSCRIBE, NO_TIMESTAMPS]
    with pytest.raises(SpecdecError, match="language must be one of en, de, not 'fr'"):
        prompt(language="french")
    assert prompt(language=None, lang_to_id=None, task_to_id=None) == [START, NO_TIMESTAMPS]


def test_every_language_has_the_code_that_transformers_gives_it():
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    from specdec.checkpoints.families.whisper import LANGUAGE_CODES

    assert {code: name for name, code in LANGUAGE_CODES.items()} == LANGUAGES
