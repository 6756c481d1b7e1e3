"""llama.cpp's logits for given tokens, on weights that its own quantizer made."""

import os

import llama_cpp
import numpy as np

from common.gguf_files import converted


class Scorer:
    def __init__(self, name: str, kind: str, context: int) -> None:
        # Its default is half of the processors.
        threads = dict.fromkeys(("n_threads", "n_threads_batch"), len(os.sched_getaffinity(0)))
        self._model = llama_cpp.Llama(
            str(converted(name, kind)), n_ctx=context, logits_all=True, verbose=False, **threads
        )

    @property
    def nbytes(self) -> int:
        """Those of its tensors, without the file's header."""
        return llama_cpp.llama_model_size(self._model.model)

    def logits(self, prompt: list[int], answer: list[int]) -> np.ndarray:
        """A row for each token of the answer, from the tokens before it."""
        self._model.reset()
        self._model.eval([*prompt, *answer[:-1]])
        return self._model.scores[len(prompt) - 1 :][: len(answer)].astype(np.float64)
