"""Writes tests/heads/files with speculators 0.9.0, whose pins conflict with this project's.

    pip install --no-deps --target FOLDER speculators==0.9.0 loguru pydantic_settings \\
        python-dotenv typing_inspection
    PYTHONPATH=FOLDER python -m tests.heads.write_files

speculators writes each head, and gives its logits and its draft tokens. The one exception is
`ours`, which specdec trains and speculators must load.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

import specdec
from specdec import training
from tests.checkpoints import reference_model, write_checkpoint
from tests.heads import tiny

SIZES = dict(
    vocab_size=32,
    hidden_size=16,
    intermediate_size=24,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=6,
    max_position_embeddings=64,
)
SLIDING = dict(sliding_window=5, layer_types=["sliding_attention"])
HEADS = {
    "trained": (dict(model_type="llama"), dict(draft_vocab_size=28)),
    "qwen3": (dict(model_type="qwen3"), dict(eagle_aux_hidden_state_layer_ids=[0, 5, 1, 2, 4])),
    "3.1": (
        dict(model_type="llama", num_hidden_layers=2, attention_bias=True),
        dict(fc_norm=True, norm_output=True, norm_before_residual=True),
    ),
    "joint": (dict(model_type="llama", rope_theta=50.0, **SLIDING), dict(norm_before_fc=True)),
}


def import_reference():
    """Its data pipeline imports packages that the model does not need."""
    unused = "datasets hs_connectors httpx openai openai.types.chat openai.types.completion"
    import transformers.models.llama.modeling_llama  # noqa: F401

    for name in unused.split():
        sys.modules.setdefault(name, mock.MagicMock(__spec__=mock.Mock()))
    import speculators.models.eagle3

    return speculators


def make_head(speculators, layer, options):
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    layer = transformers.AutoConfig.for_model(**SIZES | {"num_hidden_layers": 1} | layer)
    layer._attn_implementation = "eager"
    serving = speculators.SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=tiny.STEPS)],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig(name_or_path="target", architectures=[]),
    )
    eagle3 = speculators.models.eagle3
    options = {"draft_vocab_size": 32, "eagle_aux_hidden_state_layer_ids": [2, 3, 4]} | options
    head = eagle3.Eagle3DraftModel(
        eagle3.Eagle3SpeculatorConfig(
            transformer_layer_config=layer, speculators_config=serving, **options
        )
    )
    if head.use_draft_vocab:
        ids = torch.randperm(32)[: head.draft_vocab_size].sort().values
        head.load_vocab_mappings(torch.isin(torch.arange(32), ids), ids - torch.arange(len(ids)))
    head.load_verifier_weights()
    with torch.no_grad():
        for weight in (weight for weight in head.parameters() if weight.requires_grad):
            weight.copy_(0.2 * torch.randn(weight.shape) + (weight.ndim == 1))
    return head


def head_inputs(head, target, text):
    """Each token but the first, with the target's states at the token before it."""
    with torch.no_grad():
        states = target(torch.tensor([text]), output_hidden_states=True).hidden_states
    taps = torch.cat([states[i][:, :-1] for i in head.target_layer_ids], -1)
    tokens = torch.tensor([text[1:]])
    return taps, tokens, torch.zeros_like(tokens)


def step_logits(head, target, text):
    """`[step, place, V]`. Step `j` at place `i` reads token `i + j + 1`."""
    logits = []
    with head.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[0])):
        head(*head_inputs(head, target, text), ttt_steps=tiny.STEPS)
    return torch.stack(logits)


def train(head, target, texts):
    trained = [weight for weight in head.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(trained, 1e-2)
    for text in texts * 40:
        teacher = target(torch.tensor([text])).logits[0, 1:, head.t2d].detach().argmax(-1)
        steps = enumerate(step_logits(head, target, text))
        entropy = torch.nn.functional.cross_entropy
        optimizer.zero_grad()
        sum(entropy(logits[: len(logits) - j], teacher[j:]) for j, logits in steps).backward()
        optimizer.step()


def draft(head, target, start):
    tokens = []
    for step in range(tiny.STEPS):
        padded = [*start, *tokens, *[0] * tiny.STEPS]
        best = int(step_logits(head, target, padded)[step, len(start) - 2].argmax())
        tokens.append(best + int(head.d2t[best]))
    return tokens


def train_ours(speculators, texts):
    objective = training.Eagle3(specdec.load("target", native=False), depth=tiny.STEPS)
    examples = [training.Example(text[:5], text[5:]) for text in texts]
    settings = training.Settings(steps=5, length=32, learning_rate=1e-2)
    with tempfile.TemporaryDirectory() as folder:
        training.train(objective.with_vocabulary(examples, 28), examples, folder, settings)
        os.mkdir("ours")
        for name in ("config.json", "model.safetensors"):
            shutil.copy(Path(folder, name), "ours")
    config = speculators.SpeculatorModelConfig.from_pretrained("ours")
    config.transformer_layer_config._attn_implementation = "eager"
    return speculators.SpeculatorModel.from_pretrained("ours", config=config)


def main():
    speculators = import_reference()
    torch.manual_seed(0)
    write_checkpoint("target", num_hidden_layers=7, **SIZES)
    os.remove("target/generation_config.json")
    target, texts = reference_model("target"), [list(prompt) for prompt in tiny.PROMPTS]
    for text in texts:
        for _ in range(tiny.NEW_TOKENS):
            text.append(int(target(torch.tensor([text])).logits[0, -1].argmax()))
    heads = {name: make_head(speculators, *settings) for name, settings in HEADS.items()}
    train(heads["trained"], target, texts)
    for name, head in heads.items():
        head.save_pretrained(name)
        for path in Path(name).glob("*.py"):  # It copies its own source.
            path.unlink()
    heads["ours"] = train_ours(speculators, texts)
    with torch.no_grad():
        logits = {k: step_logits(x, target, tiny.TEXT.tolist()).numpy() for k, x in heads.items()}
        rounds = [
            tiny.reference_rounds(text, 5, lambda start: draft(heads["trained"], target, start))
            for text in texts
        ]
    assert all(np.isfinite(values).all() for values in logits.values())
    save_file(logits, "logits.safetensors")
    Path("expected.json").write_text(json.dumps({"texts": texts, "rounds": rounds}) + "\n")


if __name__ == "__main__":
    shutil.rmtree(tiny.FILES, ignore_errors=True)
    tiny.FILES.mkdir()
    with contextlib.chdir(tiny.FILES):  # So that the heads name their target by a relative path.
        main()
