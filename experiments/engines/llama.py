"""llama.cpp, through llama-cpp-python.

Settings: `weights` (a GGUF type), `options` (arguments of `Llama`), and either `lookup` (arguments
of its prompt lookup) or `draft` (`weights`, `length` and `confidence`).
"""

import os
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaDraftModel, LlamaPromptLookupDecoding

from engines import base
from engines.gguf_files import converted


class SmallModel(LlamaDraftModel):
    """Drafts greedily with its own KV cache, and stops after a token of low confidence."""

    def __init__(self, model: llama_cpp.Llama, length: int, confidence: float) -> None:
        self.model, self.length, self.confidence = model, length, confidence
        self.end = 0

    def start(self, prompt: list[int], limit: int) -> None:
        self.end = len(prompt) + limit
        self.model.reset()
        self.model.eval(prompt)

    def __call__(self, input_ids: np.ndarray, /, **_: Any) -> np.ndarray:
        model, draft_tokens = self.model, []
        shared = min(model.n_tokens, len(input_ids) - 1)
        agrees = model.input_ids[:shared] == input_ids[:shared]
        model.n_tokens = int(np.append(agrees, False).argmin())
        unread = input_ids[model.n_tokens :].tolist()
        for _ in range(min(self.length, self.end - len(input_ids) - 1)):
            model.eval(unread)
            pointer = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            logits = np.ctypeslib.as_array(pointer, (model.n_vocab(),))
            unread = [int(logits.argmax())]
            draft_tokens += unread
            if self.confidence and 1 / np.exp(logits - logits[unread]).sum() < self.confidence:
                break
        return np.array(draft_tokens, np.intc)


class Engine(base.Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._models: dict[str, llama_cpp.Llama] = {}

    def prepare(self, settings: base.Settings, prompt: list[int], answer: base.Answer) -> None:
        if repr(settings) in self._models:
            return
        drafter = None
        if "lookup" in settings:
            drafter = LlamaPromptLookupDecoding(**settings["lookup"])
        elif draft := settings.get("draft"):
            small = self._load(self.draft, draft["weights"], settings["options"])
            drafter = SmallModel(small, draft["length"], draft["confidence"])
        options = settings["options"] | {"draft_model": drafter}
        self._models[repr(settings)] = self._load(self.target, settings["weights"], options)
        self.decode(settings, prompt[:4], base.Answer(2, ()))

    def decode(self, settings: base.Settings, prompt: list[int], answer: base.Answer) -> None:
        model = self._models[repr(settings)]
        model.reset()
        if isinstance(model.draft_model, SmallModel):
            model.draft_model.start(prompt, answer.limit)
        for token in model.generate(prompt, temp=0.0):
            answer.add([token])
            if answer.finished:
                return

    def _load(self, name: str, weights: str, options: dict[str, Any]) -> llama_cpp.Llama:
        # Its default is half of the processors.
        threads = dict.fromkeys(("n_threads", "n_threads_batch"), os.cpu_count())
        path = str(converted(name, weights))
        return llama_cpp.Llama(path, n_ctx=self.context, verbose=False, **(threads | options))
