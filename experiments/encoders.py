"""Speculative decoding on T5, the family that Leviathan et al. used, and on Whisper.

python experiments/encoders.py --config.prompts=question.jsonl
"""

import functools
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import encoder_timing, tiny_encoders
from common.experiment import Experiment, load
from common.parts import Part, launch_parts
from common.tables import Row, prediction_columns

import specdec
from specdec import Sampling, SpecdecError, drafters, verifiers
from specdec.analysis import Contestant

_TASKS = {"translation": "translate English to German: ", "summarization": "summarize: "}
_SPEAKER = ("espeak-ng", "-v", "en-us", "-s", "150")  # Words a minute, as in read speech.


def table_2(experiment: Experiment) -> Iterator[Row]:
    """Acceptance rate, and predicted against measured speed-up, with rejection sampling."""
    for task in _TASKS:
        for temperature in experiment.config.temperatures:
            keys = ["prompts", "count", "words", "max_new_tokens", "t5", "t5_drafts", "length"]
            measure = functools.partial(_table_2_rows, experiment, task, temperature)
            yield from experiment.cached(f"{task}-{temperature}", keys, measure)


def _table_2_rows(experiment: Experiment, task: str, temperature: float) -> list[Row]:
    config, length = experiment.config, experiment.config.length
    methods = {
        Path(name).name: Contestant(
            drafters.DraftModel(load(name, quantize="int8"), length), verifiers.Rejection()
        )
        for name in config.t5_drafts
    }
    measured = specdec.analysis.benchmark(
        load(config.t5),
        methods,
        _sources(experiment, task, config.count),
        sampling=Sampling(temperature),
        max_new_tokens=config.max_new_tokens,
    ).overall
    return [
        {
            "case": f"{task}, {name}, temperature {temperature}",
            "prompts": measured[name].answers,
            "tokens": measured[name].tokens,
            **prediction_columns(measured[name], length),
            "speed-up of the whole call": measured[name].speedup_with_prefill,
        }
        for name in methods
    ]


def t5_speed(experiment: Experiment) -> Iterator[Row]:
    """Greedy decoding beside transformers, on translations and summaries in equal numbers."""
    config = experiment.config
    prompts = [text for task in _TASKS for text in _sources(experiment, task, config.speed_count)]
    yield from _speeds(experiment, config.t5, config.t5_drafts[0], prompts)


def whisper_speed(experiment: Experiment) -> Iterator[Row]:
    """Greedy decoding beside transformers, on news sentences that espeak-ng reads."""
    config = experiment.config
    size = config.sentences_in_a_clip
    sentences = _texts(experiment, "translation", config.clips * size)
    clips = [
        _speech(experiment, " ".join(sentences[first : first + size]))
        for first in range(0, len(sentences), size)
    ]
    yield from _speeds(experiment, config.whisper, config.whisper_draft, clips)


def _speeds(experiment: Experiment, target: str, draft: str, prompts: list[Any]) -> list[Row]:
    load.cache_clear()
    config = experiment.config
    pair = encoder_timing.Pair(target, draft, config.speed_tokens)
    return encoder_timing.compare(pair, config.setups, prompts)


def _sources(experiment: Experiment, task: str, count: int) -> list[str]:
    starts = (text.split()[: experiment.config.words] for text in _texts(experiment, task, count))
    return [_TASKS[task] + " ".join(words) for words in starts]


def _texts(experiment: Experiment, category: str, count: int) -> list[str]:
    """T5 translates only from English, so Spec-Bench's English references are the sources."""
    if not (path := experiment.config.prompts):
        raise SpecdecError("Pass Spec-Bench's question.jsonl as --config.prompts=FILE, or --quick.")
    try:
        records = map(json.loads, Path(path).read_text("utf-8-sig").strip().split("\n"))
        field = "reference" if category == "translation" else "turns"
        texts = [record[field][0] for record in records if record["category"] == category]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SpecdecError(f"{path} is not a file of Spec-Bench questions: {error!r}") from None
    if len(texts) < count:
        raise SpecdecError(f"{path} has {len(texts)} {category} prompts, and {count} are needed.")
    return [text.removeprefix("Summarize: ") for text in texts[:count]]


def _speech(experiment: Experiment, text: str) -> specdec.Audio:
    if experiment.quick:
        noise = np.random.default_rng(len(text)).normal(0, 0.1, tiny_encoders.WINDOW)
        return specdec.Audio(noise, 16_000, language="en")
    path = experiment.out / "speech.wav"
    try:
        subprocess.run([*_SPEAKER, "-w", path, "--stdin"], input=text.encode(), check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SpecdecError(f"Cannot make speech: {error}. Install espeak-ng.") from None
    # Only the first window is timed.
    samples = specdec.Audio(path).samples(16_000)[: 30 * 16_000]
    return specdec.Audio(samples, 16_000, language="en")


if __name__ == "__main__":
    predictions = ["speed-up", "predicted by the paper", "predicted with verification cost"]
    speeds = [["tokens/s"], ["seconds a call"]]
    launch_parts(
        "encoders",
        [
            Part(whisper_speed, "set-up", speeds),
            Part(t5_speed, "set-up", speeds),
            Part(table_2, "case", [predictions]),
        ],
    )
