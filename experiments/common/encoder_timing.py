"""Times an encoder-decoder model in specdec and in transformers, which take turns on each prompt.

A set-up is "LIBRARY DTYPE METHOD". The methods are plain, lookup and draft, and specdec's auto.
Decoding speed counts the tokens and the time after the first round, so that neither library's
includes the encoder or the keys and values of cross-attention.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import specdec
from common.tables import Row, speedup_columns
from specdec import clock, drafters
from specdec.analysis.bench import timing
from specdec.runtime import jobs

_DRAFT_LENGTH = 4


@dataclasses.dataclass(frozen=True)
class Pair:
    target: str
    draft: str
    max_new_tokens: int


@dataclasses.dataclass(frozen=True)
class Call:
    tokens: list[int]
    seconds: float
    later_tokens: int
    """Those after the first round."""
    later_seconds: float


def compare(pair: Pair, setups: Sequence[str], prompts: list[Any]) -> list[Row]:
    """A row for each set-up. Speed-ups and answers are compared with the first one's."""
    libraries = {"specdec": _Ours(pair), "transformers": _Transformers(pair)}
    calls: dict[str, list[Call]] = {setup: [] for setup in setups}
    for prompt in prompts:
        for setup in setups:
            library, dtype, method = setup.split()
            if method != "lookup" or isinstance(prompt, str):
                calls[setup].append(libraries[library](dtype, method, prompt))
    baseline, rows = calls[setups[0]], []
    for setup, own in calls.items():
        if own:
            timings, plain = (
                np.array([(call.later_tokens, call.later_seconds) for call in each])
                for each in (own, baseline)
            )
            same = sum(a.tokens == b.tokens for a, b in zip(own, baseline, strict=True))
            rows.append(
                {
                    "set-up": setup,
                    "tokens": sum(len(call.tokens) for call in own),
                    "tokens/s": float(timings[:, 0].sum() / timings[:, 1].sum()),
                    **speedup_columns(timings, plain),
                    "seconds a call": float(np.mean([call.seconds for call in own])),
                    "same answers": f"{same} of {len(own)}",
                }
            )
    return rows


class _Ours:
    def __init__(self, pair: Pair) -> None:
        self._pair, self._warm = pair, set()
        self._load, self._drafter = functools.cache(specdec.load), functools.cache(self._build)

    def __call__(self, dtype: str, method: str, prompt: Any) -> Call:
        target, drafter = self._load(self._pair.target, dtype=dtype), self._drafter(dtype, method)
        watch = clock.Stopwatch()
        options = {"drafter": drafter, "max_new_tokens": self._pair.max_new_tokens}
        job = next(jobs.plan(target, [prompt], **options))
        if (key := (dtype, method, job.form)) not in self._warm:
            self._warm.add(key)
            job.warm_up()
            return self(dtype, method, prompt)
        lap = timing.race({method: job})[method]
        (result,) = lap.results
        first = [*result.stats.from_drafter[:-1], False].index(False) + 1
        later = len(result.tokens) - first, lap.decode_seconds - lap.first_round_seconds
        return Call(result.tokens, watch.seconds, *later)

    def _build(self, dtype: str, method: str) -> Any:
        if method in ("plain", "lookup"):
            return None if method == "plain" else drafters.Lookup()
        draft = self._load(self._pair.draft, quantize="int8")
        if method == "draft":
            return drafters.DraftModel(draft, _DRAFT_LENGTH)
        return drafters.auto(self._load(self._pair.target, dtype=dtype), draft)


class _Transformers:
    """Each prompt is encoded once in each precision, and that time is added to every set-up's."""

    def __init__(self, pair: Pair) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._pair, self._warm = pair, set()
        self._model, self._encoded = functools.cache(self._load), functools.cache(self._encode)
        self._inputs = functools.cache(self._read)

    def __call__(self, dtype: str, method: str, prompt: Any) -> Call:
        if (dtype, method) not in self._warm:
            self._warm.add((dtype, method))
            self._generate(dtype, method, prompt, 2)
        return self._generate(dtype, method, prompt, self._pair.max_new_tokens)

    def _generate(self, dtype: str, method: str, prompt: Any, limit: int) -> Call:
        import torch

        names = [self._pair.target, *[self._pair.draft] * (method == "draft")]
        models, seconds = [self._model(name, dtype) for name in names], 0.0
        for name, model in zip(names, models, strict=True):
            states, spent = self._encoded(name, dtype, prompt)
            seconds += spent
            model.get_encoder().forward = lambda *_, states=states, **__: states
        options = {"prompt_lookup_num_tokens": _DRAFT_LENGTH} if method == "lookup" else {}
        options |= {"assistant_model": models[1]} if method == "draft" else {}
        if not isinstance(prompt, str):
            options |= {"language": prompt.language, "force_unique_generate_call": True}
        inputs = self._inputs(dtype, prompt)
        with torch.inference_mode(), warnings.catch_warnings(action="ignore"):
            streamer = _Arrivals()
            models[0].generate(**inputs, max_new_tokens=limit, streamer=streamer, **options)
        _, (first, first_tokens), *rest = streamer.arrivals  # The decoder's prompt comes first.
        later, end = [token for _, tokens in rest for token in tokens], streamer.arrivals[-1][0]
        return Call(first_tokens + later, seconds + end, len(later), end - first)

    def _load(self, name: str, dtype: str) -> Any:
        import torch
        import transformers

        is_t5 = transformers.AutoConfig.from_pretrained(name).model_type == "t5"
        kind = "AutoModelForSeq2SeqLM" if is_t5 else "AutoModelForSpeechSeq2Seq"
        model = getattr(transformers, kind).from_pretrained(name, dtype=dtype).eval()

        def choose_kernels(_: Any, inputs: tuple[Any, ...]) -> None:
            """In bfloat16, oneDNN is several times faster for many tokens, and slower for one."""
            torch.backends.mkldnn.enabled = inputs[0].shape[1] > 1

        if dtype == "bfloat16":
            for module in model.modules():
                if isinstance(module, torch.nn.Linear):
                    module.register_forward_pre_hook(choose_kernels)
        return model

    def _read(self, dtype: str, prompt: Any) -> dict[str, Any]:
        import torch
        import transformers

        if isinstance(prompt, str):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._pair.target)
            return {"input_ids": tokenizer(prompt, return_tensors="pt").input_ids}
        config = self._model(self._pair.target, dtype).config
        extract = transformers.WhisperFeatureExtractor(config.num_mel_bins)
        sizes = {"sampling_rate": prompt.rate, "max_length": 320 * config.max_source_positions}
        features = extract(prompt.data, return_tensors="pt", **sizes).input_features
        return {"input_features": features.to(getattr(torch, dtype))}

    def _encode(self, name: str, dtype: str, prompt: Any) -> tuple[Any, float]:
        import torch

        encoder, inputs = self._model(name, dtype).get_encoder(), self._inputs(dtype, prompt)
        torch.backends.mkldnn.enabled = True
        with torch.inference_mode():
            return clock.timed(type(encoder).forward, encoder, **inputs)


class _Arrivals:
    """A streamer for transformers that notes when tokens arrive."""

    def __init__(self) -> None:
        self._watch = clock.Stopwatch()
        self.arrivals: list[tuple[float, list[int]]] = []

    def put(self, tokens: Any) -> None:
        self.arrivals.append((self._watch.seconds, tokens.flatten().tolist()))

    def end(self) -> None:
        pass
