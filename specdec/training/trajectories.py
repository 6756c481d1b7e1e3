"""A model's own answers, with the Jacobi states that led to them."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specdec import clock
from specdec.api import generate
from specdec.contracts import Model, Sampling
from specdec.drafters import Jacobi
from specdec.errors import SpecdecError, check_integer, check_switch, check_type
from specdec.io.files import damaged, read_json
from specdec.models.encoder import refuse_encoder
from specdec.prompting import inputs
from specdec.results import Result
from specdec.storage.atomic import write_json
from specdec.training import runs
from specdec.training.examples import Example, check_examples, data_identity
from specdec.training.progress import Reporter, Timer
from specdec.training.repetition import is_repetitive

_BATCHES_PER_FILE = 8
_WORRYING_SHARE = 0.9


@dataclasses.dataclass(frozen=True)
class Trajectory(Example):
    """An example whose `answer` is the model's own: the fixed point of its Jacobi iteration.

    Attributes:
        starts: For each forward pass, where its block stands in the answer.
        states: For each forward pass, the block of draft tokens that went in.
        reference: The answer that the data gave.
    """

    starts: Sequence[int] = ()
    states: Sequence[Sequence[int]] = ()
    reference: Sequence[int] = ()

    def text(self, index: int) -> list[int]:
        """The answer as it looked in a pass, to its block's end. After the last, the answer."""
        if index >= len(self.starts):
            return list(self.answer)
        return [*self.answer[: self.starts[index]], *self.states[index]][: len(self.answer)]

    def wrong(self, index: int) -> list[int]:
        """The places in the answer that a pass had wrong."""
        start, state = self.starts[index], self.states[index]
        pairs = zip(state, self.answer[start:], strict=False)
        return [start + i for i, (draft, right) in enumerate(pairs) if draft != right]


def collect(
    model: Model,
    examples: Sequence[Example],
    out: str | os.PathLike[str],
    *,
    block: int = 16,
    sliding: bool = False,
    sampling: Sampling | None = None,
    max_new_tokens: int = 256,
    batch_size: int = 8,
    augment: bool = True,
    seed: int = 0,
    progress: Reporter | None = None,
) -> list[Trajectory]:
    """Answers the examples' prompts with Jacobi decoding, and leaves out repetitive answers.

    The work is kept in the folder `out`, so the same call resumes it or reads it back.

    Args:
        model: Loaded for decoding, as by `specdec.load(name)`.
        block: Positions in a forward pass. With 1, this only writes the answers.
        sliding: Record a window that moves on after each pass, instead of whole blocks.
        sampling: By default, greedy. A prompt's noise is fixed, so its sample is a fixed point too.
        augment: Put the right token in up to half of each state's wrong places.
    """
    check_type("model", model, Model, "a model from specdec.load")
    refuse_encoder(model, "Collecting trajectories")
    sampling = inputs.sampling_for(model, sampling)
    check_type("sampling", sampling, Sampling | None, "a Sampling")
    check_type("progress", progress, Callable | None, "a function")
    check_switch("sliding", sliding)
    check_examples(examples, model)
    for name, value in (("max_new_tokens", max_new_tokens), ("batch_size", batch_size)):
        check_integer(name, value, 1)
    seeds, sampling = inputs.seeds_for(seed, len(examples)), sampling or Sampling()
    drafter = Jacobi(block, sliding=sliding, record=True)
    identity = {
        "kind": "trajectories",
        "model": runs.identify(model),
        "data": data_identity(examples, model),
        "sampling": runs.identify(sampling),
    } | dict(block=block, sliding=sliding, max_new_tokens=max_new_tokens, seed=seed)

    def answer(rows: slice) -> list[dict[str, Any]]:
        results = generate(
            model,
            [list(example.prompt) for example in examples[rows]],
            drafter=drafter,
            sampling=sampling,
            max_new_tokens=max_new_tokens,
            seed=seeds[rows],
            batch_size=batch_size,
        )
        return [_record(result) for result in results]

    found: list[Trajectory] = []
    with runs.claim(out, identity) as folder:
        timer = Timer(len(examples))
        while len(found) < len(examples):
            path = folder / f"from-{len(found):07}.json"
            is_new = not path.exists()
            runs.wait_for_all()
            if is_new:
                watch = clock.Stopwatch()
                records = answer(slice(len(found), len(found) + batch_size * _BATCHES_PER_FILE))
                content = {"cpu_seconds": watch.cpu_seconds, "records": records}
                if runs.is_writer():
                    write_json(path, content, indent=None)
                runs.wait_for_all()
            found += _read(path, examples[len(found) :])
            if is_new and progress:
                progress(timer.at(len(found), {}))
        runs.finish(folder)

    rng = np.random.default_rng(seed)
    kept = [each for each in found if not is_repetitive(each.answer)]
    if not kept:
        raise SpecdecError(f"Every answer of {model.info.name} is repetitive. Fine-tune it first.")
    if len(kept) < _WORRYING_SHARE * len(found):
        warnings.warn(
            f"{len(found) - len(kept):,} of {len(found):,} answers of {model.info.name} are "
            "repetitive, and are left out. Fine-tune it first to keep more.",
            stacklevel=2,
        )
    return [augmented(each, rng) for each in kept] if augment else kept


def augmented(trajectory: Trajectory, rng: np.random.Generator) -> Trajectory:
    """Of a state's `j` wrong places, draws `j // 2` and corrects them, but never the first."""
    states = [list(state) for state in trajectory.states]
    for index, (start, state) in enumerate(zip(trajectory.starts, states, strict=True)):
        wrong = trajectory.wrong(index)
        for draw in rng.random(len(wrong) // 2):
            place = wrong[1 + int(draw * (len(wrong) - 1))]
            state[place - start] = trajectory.answer[place]
    return dataclasses.replace(trajectory, states=states)


def _record(result: Result) -> dict[str, Any]:
    report, passes = result.stats.drafter, result.stats.rounds
    return {
        "answer": result.tokens,
        "starts": report["starts"][:passes].tolist(),
        "states": report["trajectory"][:passes].tolist(),
    }


def _read(path: Path, examples: Sequence[Example]) -> list[Trajectory]:
    records = read_json(path).get("records")
    if not isinstance(records, list) or not 0 < len(records) <= len(examples):
        raise damaged(path, "it holds no trajectories for these prompts")
    try:
        return [
            Trajectory(example.prompt, group=example.group, reference=example.answer, **record)
            for example, record in zip(examples, records, strict=False)
        ]
    except TypeError as error:
        raise damaged(path, f"a trajectory is malformed ({error})") from error
