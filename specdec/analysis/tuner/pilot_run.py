"""The short run that a survey records: its settings, their checks, and its batches."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from specdec.analysis.bench.runs import Progress
from specdec.analysis.bench.workload import Workload, check_prompts
from specdec.contracts import Model, Sampling
from specdec.errors import SpecdecError, check_integer
from specdec.prompting import inputs

MOST_PROMPTS = 256


@dataclasses.dataclass
class PilotRun:
    """The settings are those of `benchmark`. Bad ones are refused before anything is timed."""

    target: Model
    workload: Workload
    sampling: Sampling | None = None
    max_new_tokens: int = 64
    seed: int = 0
    stop: str | Sequence[str] | None = None
    chat: bool = True
    chat_options: Mapping[str, Any] | None = None
    eos_ids: Sequence[int] | None = None
    skip_special_tokens: bool = True
    batch_size: int = 1
    progress: Progress = lambda *_: None

    def __post_init__(self) -> None:
        check_integer("max_new_tokens", self.max_new_tokens, 2)
        check_integer("batch_size", self.batch_size, 1)
        if len(self.workload) > MOST_PROMPTS:
            raise SpecdecError(
                f"{len(self.workload):,} prompts are too many to simulate. Sample at most "
                f"{MOST_PROMPTS}, with limit or per_category."
            )
        check_prompts(self.target, self.workload, self.chat, self.chat_options)
        self.sampling = inputs.sampling_for(self.target, self.sampling)

    def batches(self) -> Iterator[dict[str, Any]]:
        """The arguments of `jobs.plan` for each batch, but for the drafter."""
        shared = {k: value for k, value in vars(self).items() if k not in ("workload", "progress")}
        count = -(-len(self.workload) // self.batch_size)
        for index, questions in enumerate(self.workload.batches(self.batch_size)):
            self.progress("Recording", index, count)
            seeds = inputs.seeds_for(self.seed, len(questions), index * self.batch_size)
            yield shared | {"prompts": [each.prompt for each in questions], "seed": seeds}
        self.progress("Timing single passes", count, count)
