"""transformers.

Settings: `weights` (bfloat16, float32 or int8), `attention`, `options` (arguments of `generate`),
and `draft` (`weights`, and `options` for its generation config).
"""

import functools
import warnings
from typing import Any

import torch
import transformers

from engines import base


class _Streamer(transformers.generation.BaseStreamer):
    def __init__(self, answer: base.Answer) -> None:
        self.answer, self.past_prompt = answer, False

    def put(self, value: torch.Tensor) -> None:
        if self.past_prompt:
            self.answer.add(value.flatten().tolist())
        self.past_prompt = True

    def end(self) -> None:
        pass


@functools.cache
def _load(name: str, weights: str, attention: str) -> Any:
    dtype = "bfloat16" if weights == "int8" else weights
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation=attention
    )
    if weights == "int8":
        for parent in list(model.modules()):
            for key, child in parent.named_children():
                if isinstance(child, torch.nn.Linear):
                    setattr(parent, key, _Int8Linear(child))
    model.get_input_embeddings().register_forward_pre_hook(_choose_kernels)
    return model


def _choose_kernels(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
    """In bfloat16, oneDNN is several times faster for many tokens, and slower for one."""
    torch.backends.mkldnn.enabled = inputs[0].numel() > 1


class _Int8Linear(torch.nn.Module):
    """PyTorch's weight-only int8 kernel, with a scale for each output."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self.scales, self.bias = weight.abs().amax(1).clamp(min=1e-8) / 127, linear.bias
        steps = weight.float() / self.scales.float()[:, None]
        self.weight = steps.round_().clamp_(-127, 127).to(torch.int8)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        outputs = torch.ops.aten._weight_int8pack_mm(rows, self.weight, self.scales)
        outputs = outputs.reshape(*inputs.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias


class Engine(base.Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._warm: set[str] = set()

    def prepare(self, settings: base.Settings, prompt: list[int], answer: base.Answer) -> None:
        if repr(settings) not in self._warm:
            self._warm.add(repr(settings))
            self.decode(settings, prompt[:4], base.Answer(2, ()))

    def decode(self, settings: base.Settings, prompt: list[int], answer: base.Answer) -> None:
        options = dict(settings.get("options", {}))
        if draft := settings.get("draft"):
            options["assistant_model"] = _load(self.draft, draft["weights"], settings["attention"])
            options["assistant_model"].generation_config.update(**draft["options"])
        ids = torch.tensor([prompt])
        with torch.inference_mode():
            _load(self.target, settings["weights"], settings["attention"]).generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=answer.limit,
                streamer=_Streamer(answer),
                **options,
            )
