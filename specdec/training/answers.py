"""A model's own answers as examples, written for a given time and kept on disk."""

import contextlib
import dataclasses
import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specdec import clock
from specdec.checkpoints.export import write_tensors
from specdec.checkpoints.tensors import read_header
from specdec.io.files import damaged, read_json
from specdec.models import Transformer
from specdec.models.heads import Signature
from specdec.storage.atomic import atomic_write, write_json
from specdec.training.examples import Example, Recorded, TappedExample
from specdec.training.progress import Progress, Reporter
from specdec.training.recorder import answers_with_states


@dataclasses.dataclass(frozen=True)
class Answering:
    """Answers prompts in order, and writes a file into `folder` for each `batch_size` of them."""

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
        layers, size = tuple(sorted({*self.taps, self.model.config.layers})), self.batch_size
        examples, spent, nbytes, fresh = list[Example](), 0.0, 0, None
        with contextlib.ExitStack() as stack:
            for first in range(0, len(prompts), size):
                path = self.folder / f"{first}.safetensors"
                if fresh or not path.with_suffix(".json").exists():
                    is_late = first and spent * (1 + size / first) > seconds
                    if is_closed or is_late or nbytes > shutil.disk_usage(self.folder).free:
                        break
                    if fresh is None:
                        settings = layers, self.max_new_tokens, size
                        fresh = answers_with_states(self.model, prompts[first:], *settings)
                        stack.callback(fresh.close)
                    watch = clock.Stopwatch()
                    self._write(path, [*itertools.islice(fresh, size)], watch)
                stored = read_json(path.with_suffix(".json"))
                asked = prompts[first : first + size]
                examples += self._read(path, asked, stored.get("answers"), layers)
                spent, nbytes = spent + stored["seconds"], nbytes + path.stat().st_size
                done = len(examples)
                total = min(len(prompts), max(round(done * seconds / spent), done))
                progress(Progress(done, total, spent * (total / done - 1), {}))
        if not examples:
            raise damaged(self.folder, "its answers are missing")
        return examples, spent

    def _write(
        self, path: Path, answers: list[tuple[list[int], np.ndarray]], watch: clock.Stopwatch
    ) -> None:
        with atomic_write(path) as partial:
            write_tensors(partial, {str(i): states for i, (_, states) in enumerate(answers)})
        content = {"answers": [tokens for tokens, _ in answers], "seconds": watch.seconds}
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
