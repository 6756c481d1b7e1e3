"""Whole decodes of every family: against transformers, and with speculation against without."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import Proposal, Sampling, drafters
from specdec.checkpoints.families import FAMILIES, MULTIMODAL
from specdec.contracts import Noise
from tests.checkpoints import CONTEXT, VOCAB, reference_logits, write_checkpoint

PROMPTS = [[5, 17, 40, 3, 99, 61, 8, 23, 77, 12, 30], [7]]
SEEDS = [3, 4]


@specdec.pytree
class Forked(specdec.Drafter):
    """A wrong token, beside three of the known text. With a count of 0 it decodes plainly.

    Those three are wrong too at each position that `period` divides.
    """

    texts: np.ndarray
    count: int
    period: int = 1
    slots = 4

    def propose(self, state, context):
        places = context.history.length[:, None] + np.array([0, 0, 1, 2])
        tokens = jnp.take_along_axis(self.texts, places, 1, mode="clip")
        wrong = (np.arange(4) == 0) | (places % self.period == 0)
        parents = 0 * places + np.array([-1, -1, 1, 2])
        return Proposal((tokens + wrong) % VOCAB, parents, 0 * context.room + self.count), state


@jax.jit
def noise_for(positions):
    noise = Noise.from_seeds(jnp.uint32(SEEDS), True)
    return jax.vmap(lambda at: noise.gumbel(at, VOCAB), 1, 1)(positions)


# A text model that is published inside a multimodal checkpoint is tested there.
PUBLISHED = [family for family in [*FAMILIES, *MULTIMODAL] if family not in MULTIMODAL.values()]
QUICK = ("llama", "mistral", "gpt2", "jamba")


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in PUBLISHED]
)
def test_tokens_are_those_of_transformers_with_and_without_speculation(tmp_path, family):
    model = specdec.load(write_checkpoint(tmp_path, family))
    mixers = [model.config.layer(i).mixer for i in range(model.config.layers)]
    # The texts must pass the edge of every window.
    assert all((getattr(mixer, "window", None) or 0) < 20 for mixer in mixers)
    places = np.array([len(prompt) + np.arange(30) for prompt in PROMPTS])
    for temperature in (0, 1):
        options = dict(sampling=Sampling(temperature), seed=SEEDS, max_new_tokens=30, eos_ids=())
        texts = np.zeros((2, CONTEXT), np.int32)
        plain = specdec.generate(model, PROMPTS, drafter=Forked(texts.copy(), 0), **options)
        for text, result in zip(texts, plain, strict=True):
            text[: len(result.prompt_tokens) + 30] = result.prompt_tokens + result.tokens

        logits = np.take_along_axis(reference_logits(tmp_path, texts), places[..., None] - 1, 1)
        expected = (logits + temperature * noise_for(places)).argmax(-1).tolist()
        assert [result.tokens for result in plain] == expected

        # Always wrong, sometimes wrong, and always right.
        for period, least, most in ((1, 0.9, 1.1), (5, 2, 4), (CONTEXT, 3.6, 4.1)):
            fast = specdec.generate(model, PROMPTS, drafter=Forked(texts, 4, period), **options)
            assert [result.tokens for result in fast] == expected
            assert all(least < result.stats.tokens_per_round < most for result in fast)
            if model.native:
                assert [each.logprobs for each in fast] == [each.logprobs for each in plain]


@pytest.mark.hub
def test_real_pythia_decodes_as_transformers_does_with_and_without_a_draft():
    name, prompt = "EleutherAI/pythia-70m", "The three longest rivers of Europe are"
    model, drafter = specdec.load(name), drafters.DraftModel(specdec.load(name, quantize="int8"))
    for sampling in (Sampling(0.8, top_p=0.9), Sampling()):
        options = dict(sampling=sampling, seed=0, max_new_tokens=40)
        plain = specdec.generate(model, prompt, **options)
        fast = specdec.generate(model, prompt, drafter=drafter, **options)
        assert fast.tokens == plain.tokens
        assert fast.stats.accepted > 0
    best = reference_logits(name, [plain.prompt_tokens + plain.tokens])[0].argmax(-1)
    assert plain.tokens == best[len(plain.prompt_tokens) - 1 : -1].tolist()
