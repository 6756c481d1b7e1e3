"""Consistency LLMs (Kou et al., arXiv 2403.00835)."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from jax import lax
from jaxtyping import Array

from specdec.errors import SpecdecError, set_integer, set_number
from specdec.ops.reductions import first_argmax
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static
from specdec.training.batches import Batch, Row
from specdec.training.collapse import watch_for_collapse
from specdec.training.examples import Example
from specdec.training.losses import cross_entropy, forward_kl
from specdec.training.objective import Metrics, Params, Tuning, check_choice
from specdec.training.trajectories import Trajectory


@pytree
class Consistency(Tuning):
    """Teaches a model to predict from a wrong Jacobi state what it would from a better one.

    The loss is KL(teacher || student), averaged from each state's first wrong token on, plus a
    next-token loss. The teacher is the model itself, without a gradient. The answer and the states
    are branches of one row, so one pass gives all of it. It trains on the output of `collect`.

    Attributes:
        teacher: "global" reads the fixed point, and "local" the trajectory's next state.
        next_token: The weight of the next-token loss.
        labels: Its text: the model's "own" answer, or the data's "reference".
        smoothing: Its label smoothing.
        states: How many states are drawn for each block of an answer, while the row has room.
        watch: How many prompts are answered at each checkpoint, to notice a collapse.
    """

    teacher: str = static(default="global")
    next_token: float = 1.0
    labels: str = static(default="own")
    smoothing: float = 0.0
    states: int = static(default=1)
    watch: int = static(default=8)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("teacher", self.teacher, ("global", "local"))
        check_choice("labels", self.labels, ("own", "reference"))
        set_number(self, "next_token", 0)
        set_number(self, "smoothing", 0, 1)
        set_integer(self, "states", 1)
        set_integer(self, "watch", 0)

    @property
    def terms(self) -> Mapping[str, int]:
        return {"answer": 1, "state": 1}

    def lay_out(self, row: Row, example: Example, rng: np.random.Generator) -> None:
        if not isinstance(example, Trajectory):
            raise SpecdecError("Consistency trains on trajectories. Make them with collect.")
        prompt = example.prompt
        labels = example.answer if self.labels == "own" else example.reference
        labelled, fixed_point = (row.add_answer(prompt, text) for text in (labels, example.answer))
        row.mark("answer", labelled, labels)
        # What an empty row would have left, so that the draw does not depend on the neighbours.
        used = len(prompt) + len({*fixed_point, *labelled})
        room = min(row.scored, (row.length - used) // (2 if self.teacher == "local" else 1))
        for index in self._draw(example, rng):
            first, text = example.wrong(index)[0], example.text(index)[:-1]
            if (room := room - len(text[first:])) < 0:
                break
            students = row.add(text[first:], fixed_point[first])
            better = example.text(index + 1) if self.teacher == "local" else example.answer
            row.mark("state", students, row.add(better[first : len(text)], fixed_point[first]))

    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        model, answers, states = self.tuned(params), batch.marks["answer"], batch.marks["state"]
        hidden = batch.states(model)[-1]
        logits, student = model.logits(answers.read(hidden)), model.logits(states.read(hidden))
        teacher = lax.stop_gradient(model.logits(pick(hidden, states.targets[..., 0])))
        next_token = answers.mean(cross_entropy(logits, answers.targets[..., 0], self.smoothing))
        consistency = states.mean(forward_kl(teacher, student))
        return {
            "loss": consistency + self.next_token * next_token,
            "consistency": consistency,
            "next_token": next_token,
            "agreement": states.mean(first_argmax(teacher) == first_argmax(student)),
        }

    def inspect(self, params: Params, examples: Sequence[Example]) -> dict[str, float]:
        if not self.watch:
            return {}
        watched = examples[:: max(1, len(examples) // self.watch)][: self.watch]
        return watch_for_collapse(self.result(params), watched)

    def _draw(self, trajectory: Trajectory, rng: np.random.Generator) -> list[int]:
        """Passes that had something wrong, evenly over the answer, in random order."""
        unsettled = [i for i in range(len(trajectory.starts)) if trajectory.wrong(i)]
        blocks = itertools.groupby(
            unsettled, lambda i: trajectory.starts[i] // len(trajectory.states[i])
        )
        drawn = [i for _, passes in blocks for i in rng.permutation(list(passes))[: self.states]]
        return rng.permutation(drawn).tolist()
