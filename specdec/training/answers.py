"""A model's greedy answers, with the hidden states that it had as it wrote them."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specdec import clock
from specdec.api import generate
from specdec.checkpoints.export import write_tensors
from specdec.checkpoints.tensors import read_header
from specdec.contracts import Context, Review, State
from specdec.decoding.rounds import Plain
from specdec.io.files import damaged, read_json
from specdec.models import Transformer
from specdec.models.heads import Signature
from specdec.ops.rows import write_rows
from specdec.pytrees import pytree, static
from specdec.storage.atomic import atomic_write, write_json
from specdec.training.examples import Example, Recorded, TappedExample
from specdec.training.progress import Progress, Reporter

_BATCHES_A_FILE = 3


@dataclasses.dataclass(frozen=True)
class Answering:
    """Answers prompts in order, a file at a time, into `folder`."""

    model: Transformer
    taps: tuple[int, ...]
    folder: Path
    max_new_tokens: int
    batch_size: int

    def run(
        self, prompts: Sequence[list[int]], seconds: float, progress: Reporter, is_closed: bool
    ) -> tuple[list[Example], float]:
        """Goes on for about so long in all, or until the states fill half of the free disk.

        If `is_closed`, it only reads what earlier calls wrote. Returns all the examples, and the
        seconds that they took.
        """
        layers = tuple(sorted({*self.taps, self.model.config.layers}))
        recorder = _Recorder(layers, max(map(len, prompts)) + self.max_new_tokens)
        count, examples, spent, nbytes = self.batch_size * _BATCHES_A_FILE, list[Example](), 0.0, 0
        for first in range(0, len(prompts), count):
            path, asked = self.folder / f"{first}.safetensors", prompts[first : first + count]
            if not (answers := path.with_suffix(".json")).exists():
                is_late = first and spent * (1 + count / first / 2) > seconds
                if is_closed or is_late or nbytes > shutil.disk_usage(self.folder).free:
                    break
                self._write(path, asked, recorder)
            stored = read_json(answers)
            examples += self._read(path, asked, stored.get("answers"), layers)
            spent, nbytes = spent + stored["seconds"], nbytes + path.stat().st_size
            total = min(len(prompts), max(round(len(examples) * seconds / spent), len(examples)))
            progress(Progress(len(examples), total, spent * (total / len(examples) - 1), {}))
        if not examples:
            raise damaged(self.folder, "its answers are missing")
        return examples, spent

    def _write(self, path: Path, prompts: Sequence[list[int]], recorder: "_Recorder") -> None:
        watch, limit = clock.Stopwatch(), self.max_new_tokens
        results = generate(
            self.model, prompts, drafter=recorder, max_new_tokens=limit, batch_size=self.batch_size
        )
        # The model has not read an answer's last token.
        states = {
            str(i): np.array(x.stats.drafter["states"][: len(x.prompt_tokens) + len(x.tokens) - 1])
            for i, x in enumerate(results)
        }
        with atomic_write(path) as partial:
            write_tensors(partial, states)
        content = {"answers": [result.tokens for result in results], "seconds": watch.seconds}
        write_json(path.with_suffix(".json"), content, indent=None)

    def _read(
        self, path: Path, prompts: Sequence[list[int]], answers: object, layers: tuple[int, ...]
    ) -> list[Example]:
        if not isinstance(answers, list) or len(answers) != len(prompts):
            raise damaged(path.with_suffix(".json"), "it lacks the answers to its prompts")
        found, source, examples = read_header(path), Signature.of(self.model), list[Example]()
        for i, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            shape = len(prompt) + len(answer) - 1, len(layers), self.model.config.width
            if getattr(found.get(str(i)), "shape", None) != shape:
                raise damaged(path, f"it lacks the states of its answer {i + 1}")
            examples.append(
                TappedExample(prompt, answer, "", Recorded(layers, source, found[str(i)]))
            )
        return examples


@pytree
class _Recorder(Plain):
    """Drafts nothing. Its state is the hidden states of the text so far."""

    layers: tuple[int, ...] = static()
    size: int = static()

    @property
    def taps(self) -> tuple[int, ...]:
        return self.layers

    def init(self, context: Context) -> State:
        assert context.hidden is not None
        length = context.history.length
        return _stacked(context.hidden.window(self.layers, 0 * length, length - 1, self.size))

    def observe(self, state: State, context: Context, review: Review) -> State:
        root = review.distributions.history.length - 1
        return write_rows(state, root, _stacked(review.taps), jnp.minimum(context.room, 1))

    def report(self, state: State) -> dict[str, Array]:
        return {"states": state}


def _stacked(taps: Sequence[Array]) -> Array:
    return jnp.stack(taps, 2).astype(jnp.bfloat16)  # Some states overflow float16.
