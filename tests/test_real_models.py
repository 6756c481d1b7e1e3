"""Greedy tokens on real checkpoints equal those of transformers in float32."""

import numpy as np
import pytest

import specdec
from specdec import drafters
from tests.checkpoints import reference_model

pytestmark = pytest.mark.hub

PROMPTS = ["Name three rivers of Europe, and say where each ends.", "def mean(values):"]


@pytest.mark.parametrize(
    ("name", "draft_name"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("openai-community/gpt2", "distilbert/distilgpt2"),
        ("distilbert/distilgpt2", None),
    ],
)
def test_greedy_tokens_equal_the_references(name, draft_name):
    import torch
    import transformers

    target, reference = specdec.load(name), reference_model(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    results = specdec.generate(target, PROMPTS, max_new_tokens=32)
    for prompt, result in zip(PROMPTS, results, strict=True):
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        assert result.prompt_tokens == tokenizer(prompt).input_ids
        # If every token is the reference's choice after the same text, the two decode alike.
        with torch.no_grad():
            logits = reference(torch.tensor([result.prompt_tokens + result.tokens])).logits
        best = logits[0, len(result.prompt_tokens) - 1 : -1].log_softmax(-1).max(-1)
        assert result.tokens == best.indices.tolist()
        np.testing.assert_allclose(result.logprobs, best.values, atol=2e-3)
        assert result.text == tokenizer.decode(
            result.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert len(result.tokens) == 32 or result.tokens[-1] == tokenizer.eos_token_id

    if draft_name:
        drafter = drafters.DraftModel(specdec.load(draft_name, quantize="int8"))
        drafted = specdec.generate(target, PROMPTS, drafter=drafter, max_new_tokens=32)
        assert [result.tokens for result in drafted] == [result.tokens for result in results]
        assert min(result.stats.tokens_per_round for result in drafted) > 1.5
        sampled = dict(sampling=specdec.Sampling(0.8, top_p=0.9), seed=3, max_new_tokens=24)
        plain, fast = (
            specdec.generate(target, PROMPTS, drafter=d, **sampled) for d in (None, drafter)
        )
        assert [result.tokens for result in fast] == [result.tokens for result in plain]
