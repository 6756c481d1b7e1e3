"""Tiny heads that are made of the modules of transformers, and drafting with them."""

import torch
import transformers
from transformers.modeling_layers import MtpModel

from tests.checkpoints import SETTINGS, edit_tensors, reference_model, write_checkpoint
from tests.heads import tiny
from tests.heads.tiny import PROMPTS, STEPS, answers

MTP_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


def randomize(module):
    generator = torch.Generator().manual_seed(1)
    scalars = [buffer for name, buffer in module.named_buffers() if name.endswith("layer_scalar")]
    with torch.no_grad():
        for weight in (*module.parameters(), *scalars):
            noise = 0.2 * torch.randn(weight.shape, generator=generator)
            weight.copy_(weight + noise if weight.ndim == 1 else noise)
    return module.eval()


def fit(module, loss):
    """A few steps, so that some draft tokens are accepted."""
    optimizer = torch.optim.Adam(module.parameters(), 1e-2)
    for _ in range(25):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def greedy_texts(target):
    return [[*result.prompt_tokens, *result.tokens] for result in answers(target)]


def assert_rounds_match(target, drafter, texts, draft):
    with torch.no_grad():
        wanted = [tiny.reference_rounds(text, 5, draft) for text in texts]
    results = answers(target, drafter)
    assert [[*result.prompt_tokens, *result.tokens] for result in results] == texts
    assert [result.stats.rounds for result in results] == wanted
    assert sum(wanted) < 0.75 * len(PROMPTS) * tiny.NEW_TOKENS
    return sum(wanted)


class Mtp:
    """The reference's layer for a checkpoint, which `save` adds to it under Qwen's names."""

    def __init__(self, folder):
        self.folder, self.target = folder, reference_model(folder).requires_grad_(False)
        config = self.target.config.get_text_config()
        config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
        self.model = MtpModel(self.target, 1)
        self.layer = randomize(self.model.layers[0])

    def save(self):
        own = {}
        for name, weight in self.layer.state_dict().items():
            first, rest = name.split(".", 1)
            own[f"mtp.{MTP_NAMES[first]}.{rest}"] = weight.numpy()
        edit_tensors(self.folder, lambda old: old | own)

    def states(self, texts):
        return self.target.get_decoder()(torch.tensor(texts)).last_hidden_state

    def features(self, before, tokens):
        tokens = torch.tensor(tokens)
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        return self.model.forward_layer(0, before, positions, None, input_ids=tokens)

    def chain(self, start, draft=None):
        """The logits after each token but the first, and the greedy draft unless one is given."""
        text, before = list(start), self.states([start[:-1]])
        for step in range(STEPS):
            features = self.features(before, [text[1:]])
            logits = self.target.lm_head(features)[0]
            before = torch.cat([before, features[:, -1:]], 1)
            text.append(int(logits[-1].argmax()) if draft is None else draft[step])
        return logits, text[len(start) :]


class Assistant:
    def __init__(self, folder, family="gemma4", **options):
        self.target = reference_model(write_checkpoint(folder / "target", f"{family}_text"))
        self.target.requires_grad_(False)
        text = SETTINGS[f"{family}_text"] | dict(hidden_size=12, num_attention_heads=4)
        text |= dict(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
        text |= dict(num_kv_shared_layers=2, use_double_wide_mlp=False)
        text |= dict(hidden_size_per_layer_input=0, vocab_size_per_layer_input=0)
        config = transformers.AutoConfig.for_model(
            f"{family}_assistant", text_config=text, backbone_hidden_size=36, **options
        )
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        self.model, self.folder = randomize(model), folder / "assistant"

    def read(self, texts):
        """The target's last state, and the keys and values that its last token saw."""
        out = self.target.model(torch.tensor(texts), return_shared_kv_states=True)
        shared = dict(out.shared_kv_states)
        shared["sliding_attention"] = tuple(x[:, :, -8:] for x in shared["sliding_attention"])
        return out.last_hidden_state[:, -1:], shared, torch.tensor([[len(texts[0])]])

    def step(self, before, shared, position, tokens):
        embedded = self.target.get_input_embeddings()(torch.tensor(tokens)[:, None])
        both = torch.cat([embedded, before], -1)
        out = self.model(inputs_embeds=both, position_ids=position, shared_kv_states=shared)
        return out.logits[:, 0], out.last_hidden_state

    def draft(self, start):
        (before, *context), tokens = self.read([start[:-1]]), start[-1:]
        for _ in range(STEPS):
            logits, before = self.step(before, *context, tokens[-1:])
            tokens.append(int(logits.argmax()))
        return tokens[1:]
