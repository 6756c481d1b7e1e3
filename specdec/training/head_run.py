"""From a model and prompts to an EAGLE-3 head, within a budget of time."""

import dataclasses
import hashlib
import os
import shutil
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from specdec import clock, ops
from specdec.checkpoints.drafts import load_draft
from specdec.checkpoints.saved import MANIFEST, read_manifest
from specdec.errors import SpecdecError, check_integer, check_number
from specdec.models import Transformer
from specdec.models.encoder import refuse_encoder
from specdec.storage.environment import has_bfloat16
from specdec.storage.identity import arrays_digest
from specdec.training import runs
from specdec.training.answers import Answering
from specdec.training.examples import Example, digest
from specdec.training.objectives.eagle3 import Eagle3
from specdec.training.progress import Reporter
from specdec.training.settings import Settings
from specdec.training.trainer import step_seconds, train

_ANSWERING_SHARE = 0.4
_HELD_OUT = 8
_LONGEST_TEXT = 2048
"""Training attends with a mask, whose cost grows with the square of this."""
_DEPTH, _MOST_EPOCHS, _COVERAGE = 3, 10, 0.99
_RATE, _RATE_WIDTH = 3e-3, 576
"""It suits SmolLM2-135M. A wider head gets less, since each of its outputs sums more updates."""
_CHECKPOINT_SECONDS = 60
_LATER_STEPS = 1.1
"""Over the fastest trial step. They also read new examples from disk, and write checkpoints."""


def train_head(
    target: Transformer,
    prompts: Sequence[list[int]],
    out: str | os.PathLike[str],
    *,
    minutes: float,
    max_new_tokens: int,
    start: str | None,
    answering: Reporter,
    stepping: Reporter,
) -> list[list[int]]:
    """Has `target` answer the prompts, and trains a head on that. The same call resumes.

    Args:
        target: Loaded for decoding.
        prompts: Their token ids.
        out: The folder of the head, and meanwhile of the answers and the checkpoints.
        minutes: For answering and training together, over all calls.
        max_new_tokens: The limit for each answer.
        start: An EAGLE-3 head to start from.
        answering: Is told of the answers.
        stepping: Is told of the training steps.

    Returns:
        The prompts that it has held out.
    """
    refuse_encoder(target, "Training")
    check_number("minutes", minutes, 0.01, 1e6)
    check_integer("max_new_tokens", max_new_tokens, 2, _LONGEST_TEXT - 1)
    if not isinstance(target, Transformer):
        raise SpecdecError(f"Heads are trained for a model, not for {type(target).__name__}.")
    held_out, prompts = _split(target, prompts, max_new_tokens)
    model = _stand_in(target)
    head: Any = start and load_draft(start, model, quantize=None, strict=False)
    objective = Eagle3(model, depth=_DEPTH, start=head or None, is_own_text=True)
    started_from = arrays_digest(head) if head else ""
    identity = {
        "kind": "head from prompts",
        "model": runs.identify(target),
        "prompts": digest(Example(prompt, []) for prompt in (*held_out, *prompts)),
        "start": started_from,
        "minutes": minutes,
        "max_new_tokens": max_new_tokens,
    }
    # A head that is trained further gets other prompts first.
    order = np.random.default_rng(int(started_from or "0", 16)).permutation(len(prompts))
    with runs.claim(out, identity) as folder:
        answers, run = folder / "answers", folder / "training"
        if not runs.is_finished(folder):
            answers.mkdir(exist_ok=True)
            batch_size = 32 if jax.default_backend() == "cpu" else 64
            writer = Answering(target, objective.taps, answers, max_new_tokens, batch_size)
            # A training run that has begun must get the same examples again.
            begun = read_manifest(run).get("run")
            examples, spent = writer.run(
                [prompts[i] for i in order], 60 * minutes * _ANSWERING_SHARE, answering, bool(begun)
            )
            if _has_targets_matrix(head, model):
                objective = objective.with_vocabulary(examples, _vocabulary_size(examples))
            settings = _settings(objective, examples, 60 * minutes - spent, begun)
            train(objective, examples, run, settings, progress=stepping)
            others = shutil.ignore_patterns(MANIFEST, ".*")
            shutil.copytree(run, folder, ignore=others, dirs_exist_ok=True)
            runs.finish(folder)
        for spare in (answers, run):
            shutil.rmtree(spare, ignore_errors=True)
    return held_out


def _split(
    target: Transformer, prompts: Sequence[list[int]], limit: int
) -> tuple[list[list[int]], list[list[int]]]:
    """The prompts to hold out, and the others. Equal ones count once."""
    longest = min(_LONGEST_TEXT, target.rereads_at or target.max_context) - limit
    distinct = [*map(list, dict.fromkeys(map(tuple, prompts)))]
    fitting = [prompt for prompt in distinct if len(prompt) <= longest]
    if len(fitting) < 2:
        raise SpecdecError(
            f"Training needs at least 2 different prompts of up to {max(longest, 0):,} tokens, and "
            f"there are {len(fitting)}. Hundreds are better. A lower max_new_tokens admits longer."
        )
    if left_out := len(distinct) - len(fitting):
        warnings.warn(
            f"{left_out:,} prompts of over {longest:,} tokens are left out.", stacklevel=3
        )
    fitting.sort(key=lambda prompt: hashlib.sha256(repr(prompt).encode()).digest())
    count = min(_HELD_OUT, -(-len(fitting) // 10))
    return fitting[:count], fitting[count:]


def _stand_in(target: Transformer) -> Transformer:
    """In float32, what a head's training reads of its target, which spares a copy of the layers."""

    def columns(weight: Any, count: int | None = None) -> dict[str, np.ndarray]:
        ids = np.array_split(np.arange(count or weight.shape[1]), 1 if count else 16)
        return {"weight": np.concatenate([ops.embed(weight, part) for part in ids]).T.copy()}

    params: dict[str, Any] = {
        name: columns(target.params[name]["weight"])
        for name in {"embedding", target.config.output_table}
    }
    params["final_norm"] = jax.tree.map(np.float32, target.params["final_norm"])
    # Enough of the last layer for its `Signature`.
    names, last = (
        target.config.layer(target.config.layers - 1).matrices(),
        target.params["layers"][-1],
    )
    params["layers"] = ({name: columns(last[name]["weight"], 2) for name in (names[0], names[-1])},)
    return Transformer(jax.device_put(params), target.config, info=target.info)


def _has_targets_matrix(head: Any, model: Transformer) -> bool:
    """Whether its vocabulary can be chosen anew. A published head has trained its own matrix."""
    if not (head and head.output_size):
        return True
    ids = slice(None) if head.token_ids is None else head.token_ids
    table = model.params[model.config.output_table]["weight"][:, ids]
    return bool(np.allclose(head.params["head"]["weight"], table, atol=1e-3))


def _vocabulary_size(examples: Sequence[Example]) -> int:
    counts = np.sort(np.bincount(np.concatenate([example.answer for example in examples])))[::-1]
    needed = int(np.searchsorted(np.cumsum(counts), _COVERAGE * counts.sum())) + 1
    return min(max(_rounded_up(needed, 512), 2048), 32_000)


def _rounded_up(number: int, step: int) -> int:
    return number + -number % step


def _settings(
    objective: Eagle3, examples: Sequence[Example], seconds: float, begun: Any
) -> Settings:
    """The fast settings, with as many steps as fit into `seconds`."""
    answers = [len(example.answer) for example in examples]
    sizes = [len(example.prompt) + len(example.answer) for example in examples]
    length = _rounded_up(max(*sizes, 768), 64)
    scored = _rounded_up(max(*answers, length * sum(answers) // sum(sizes)), 64)
    # A step has about so many tokens of answers, unless their prompts are far longer.
    tokens = 1024 if jax.default_backend() == "cpu" else 8192
    rate = _RATE * min(_RATE_WIDTH / objective.model.config.width, 1) ** 0.5
    settings = Settings(
        rows=max(min(round(tokens / scored), 4 * tokens // length), 1),
        length=length,
        scored=scored,
        optimizer="muon",
        learning_rate=rate / (1 if objective.start is None else 3),
        warmup=0.05,
        dtype=begun["dtype"] if begun else "bfloat16" if has_bfloat16() else "float32",
    )
    if begun:
        steps = begun["steps"]
    else:
        watch, most = clock.Stopwatch(), _MOST_EPOCHS * sum(sizes) // (settings.rows * length)
        pace = _LATER_STEPS * step_seconds(objective, examples, settings)
        # The run compiles once more, since its schedule depends on the steps.
        steps = max(min(int((seconds - 2 * watch.seconds) / pace), most), 1)
    every = max(steps // max(int(seconds / _CHECKPOINT_SECONDS), 1), 1)
    return dataclasses.replace(settings, steps=steps, checkpoint_every=every)
