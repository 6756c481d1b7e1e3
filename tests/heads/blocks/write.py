"""Has the reference packages write the tiny block heads in this folder, and their outputs.

Their pins conflict with ours, so install them apart, and run this from the repository's root:

    pip install --no-deps --target oracles dflash==0.1.0 speculators==0.9.0
    PYTHONPATH=oracles:. python tests/heads/blocks/write.py [NAME ...]

Each head's `expected.npz` holds what the package computes for one block after `TEXT`. For a trained
head it also holds the rounds that the package's own loop needs for each of `PROMPTS`.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"
# speculators imports these for its data pipeline, which is not used here.
for unused in (
    "openai",
    "openai.types.chat",
    "openai.types.completion",
    "datasets",
    "hs_connectors",
    "httpx",
):
    sys.modules[unused] = mock.MagicMock(__spec__=mock.Mock())

import dflash.model as zlab  # noqa: E402
import numpy as np  # noqa: E402
import speculators  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

import specdec  # noqa: E402
from specdec import training  # noqa: E402
from tests.heads.blocks.texts import ANCHOR, NEW_TOKENS, PROMPTS, TEXT, VOCAB  # noqa: E402

BLOCK, MASK, TAPS = 5, VOCAB - 1, [1, 3]
SIZES = dict(vocab_size=VOCAB, hidden_size=16, intermediate_size=16, head_dim=8)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=64)
SLIDING = dict(use_sliding_window=True, layer_types=["sliding_attention", "full_attention"])
SECOND = dict(conv_kernel_size=2, conv_group_size=4, selector_rank=4, selector_top_k=6)
SCALES = dict(input_embedding_scale=1.5, output_multiplier=0.7, final_logit_softcapping=9.0)

ZLAB = {
    "zlab-dflash": (zlab.DFlashDraftModel, dict(attention_bias=True), {}),
    "zlab-sliding": (
        zlab.DFlashDraftModel,
        SLIDING | dict(sliding_window=6),
        dict(target_layer_ids=[0, 4]),  # The last layer, whose state transformers gives normalised.
    ),
    "zlab-dflash2": (
        zlab.DFlash2DraftModel,
        SLIDING | dict(sliding_window=6, is_causal=False),
        SECOND | SCALES,
    ),
}
TRAINED = ("zlab-dflash", "zlab-dflash2")
SPECULATORS = {
    "speculators-dflash": ("dflash", dict(draft_vocab_size=20)),
    "speculators-dflash2": ("dflash2", SECOND),
    "speculators-vanilla": ("dspark", dict(markov_rank=4)),
    "speculators-gated": (
        "dspark",
        dict(markov_rank=4, markov_head_type="gated", draft_vocab_size=20)
        | dict(sample_from_anchor=False, confidence_head_with_markov=False),
    ),
    "speculators-rnn": (
        "dspark",
        dict(markov_rank=4, markov_head_type="rnn", sliding_window_non_causal=True),
    ),
}
SHORT_WINDOWS = ("speculators-gated", "speculators-rnn")


def randomize(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.copy_(0.3 * torch.randn(weight.shape) + (weight.ndim == 1))


def save(model, name):
    """In bfloat16, to be small. The model keeps the rounded weights."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    model.save_pretrained(name)
    for weight in model.parameters():
        weight.data = weight.data.float()
    for path in Path(name).iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            path.unlink()


def write_target():
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=5, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config)
    randomize(model)
    save(model, "target")


def read_target():
    target = transformers.AutoModelForCausalLM.from_pretrained("target", dtype=torch.float32)
    return target.requires_grad_(False)


def zlab_block(head, target, tokens, anchor):
    """The final hidden states of the slots that predict, as the package's loop computes them."""
    states = target(tokens[:, :anchor], output_hidden_states=True).hidden_states
    block = torch.full((len(tokens), BLOCK), MASK)
    block[:, 0] = tokens[:, anchor]
    scale = head.config.dflash_config.get("input_embedding_scale", 1)
    return head(
        target_hidden=zlab.extract_context_feature(states, head.target_layer_ids),
        noise_embedding=target.model.embed_tokens(block) * scale,
        position_ids=torch.arange(anchor + BLOCK)[None],
    )[:, 1:]


def write_zlab(name):
    kind, settings, own = ZLAB[name]
    own = dict(block_size=BLOCK, mask_token_id=MASK, target_layer_ids=[t - 1 for t in TAPS]) | own
    config = transformers.Qwen3Config(
        **SIZES, **settings, num_hidden_layers=2, num_target_layers=5, dflash_config=own
    )
    head, target, prompts = kind(config).eval(), read_target(), torch.tensor(PROMPTS)
    randomize(head)
    if name in TRAINED:
        texts = target.generate(prompts, max_new_tokens=NEW_TOKENS + BLOCK, do_sample=False)
        optimizer = torch.optim.Adam(head.parameters(), 1e-2)
        for anchor in (prompts.shape[1] + torch.randint(NEW_TOKENS, (500,))).tolist():
            logits = head.compute_logits(zlab_block(head, target, texts, anchor), target.lm_head)
            labels = texts[:, anchor + 1 : anchor + BLOCK]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels).backward()
            optimizer.step()
    save(head, name)

    head.requires_grad_(False)
    text = torch.tensor([TEXT])
    hidden = zlab_block(head, target, text, ANCHOR)
    logits, previous = head.compute_logits(hidden, target.lm_head), text[:, ANCHOR:][:, : BLOCK - 1]
    if kind is zlab.DFlash2DraftModel:
        path, candidates, q = head.propose(hidden, previous[:, 0], target.lm_head, 1.0)
        logits = torch.full_like(logits, -torch.inf).scatter(-1, candidates, q.log())
        previous = torch.cat([previous[:, :1], path[:, :-1]], 1)
    expected = dict(log_probs=logits[0].log_softmax(-1), previous=previous[0])
    if name in TRAINED:
        passes, rounds = [], []
        target.register_forward_hook(lambda *_: passes.append(None))
        for prompt in prompts:
            passes.clear()
            head.spec_generate(target, prompt[None], NEW_TOKENS, None)
            rounds.append(len(passes) - 1)  # The first pass is the prefill.
        expected["rounds"] = rounds
        print(name, "rounds", rounds)
    np.savez(f"{name}/expected.npz", **expected)


def write_speculators(name):
    algorithm, settings = SPECULATORS[name]
    layer = transformers.Qwen3Config(
        **SIZES, **SLIDING, sliding_window=6 if name in SHORT_WINDOWS else 32, num_hidden_layers=2
    )
    settings = dict(draft_vocab_size=VOCAB) | settings
    kept = torch.randperm(VOCAB) < settings["draft_vocab_size"]
    head = speculators.SpeculatorModel.registry[algorithm].from_training_args(
        layer,
        t2d=kept,
        d2t=kept.nonzero()[:, 0] - torch.arange(settings["draft_vocab_size"]),
        verifier_name_or_path="target",
        target_layer_ids=TAPS,
        block_size=BLOCK,
        mask_token_id=MASK,
        draft_attn_impl="eager",
        **settings,
    )
    randomize(head)
    save(head, name)
    expect_of_speculators(head, name)


def write_ours(name):
    """A head from our own trainer, which the package then loads."""
    model = specdec.load("target", native=False, dtype="float32")
    answers = specdec.generate(model, PROMPTS, max_new_tokens=NEW_TOKENS)
    examples = [training.Example(each.prompt_tokens, each.tokens) for each in answers]
    objective = training.DSpark(model, block=BLOCK, layers=2, rank=4, taps=tuple(TAPS))
    settings = training.Settings(steps=30, length=64, learning_rate=1e-2)
    Path(name).mkdir()
    with tempfile.TemporaryDirectory() as run:
        training.train(objective, examples, run, settings)
        for file in ("config.json", "model.safetensors"):
            shutil.copy(Path(run, file), name)
    config = speculators.SpeculatorModelConfig.from_pretrained(name)
    config.transformer_layer_config._attn_implementation = "eager"
    head = speculators.SpeculatorModel.from_pretrained(name, config=config, dtype=torch.float32)
    expect_of_speculators(head, name)


@torch.no_grad()
def expect_of_speculators(head, name):
    text = torch.tensor([TEXT])
    states = read_target()(text, output_hidden_states=True).hidden_states
    taps = torch.cat([states[tap] for tap in head.target_layer_ids], -1)
    only_anchor = (torch.arange(len(TEXT)) == ANCHOR)[None].float()
    arguments = (taps, text, only_anchor, states[-1], torch.zeros_like(text))
    hidden, logits, *_ = head._backbone_forward(*arguments, max_anchors=1)
    first = 0 if head.config.sample_from_anchor else 1
    previous = text[:, ANCHOR:][:, : BLOCK - first]
    hidden, logits, expected = hidden[:, first:], logits[:, first:], {"previous": previous[0]}
    if markov := getattr(head, "markov_head", None):
        logits = logits + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
        if head.config.confidence_head_with_markov:
            hidden = torch.cat([hidden, markov.prev_embeddings(previous)], -1)
        expected["confidence"] = head.confidence_head(hidden).sigmoid()[0]
    ids = torch.arange(logits.shape[-1]) + (0 if head.d2t is None else head.d2t)
    if selector := getattr(head, "candidate_selector", None):
        ids, logits = selector.select(logits, hidden, previous)
    spread = torch.full((*logits.shape[:2], VOCAB), -torch.inf)
    spread = spread.scatter(-1, ids.expand_as(logits), logits)
    np.savez(f"{name}/expected.npz", log_probs=spread[0].log_softmax(-1), **expected)


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    writers = {"target": lambda name: write_target()} | dict.fromkeys(ZLAB, write_zlab)
    writers |= dict.fromkeys(SPECULATORS, write_speculators) | {"ours": write_ours}
    for name in sys.argv[1:] or writers:
        shutil.rmtree(name, ignore_errors=True)
        torch.manual_seed(list(writers).index(name))
        writers[name](name)
