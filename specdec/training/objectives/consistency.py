"""Consistency LLMs (Kou et al., arXiv 2403.00835).

The prompt, the answer and several states are branches of one row under tree attention, so one pass
gives the teacher's, the student's and the next-token logits. Keep the next-token loss: without it,
a small model collapsed into repetition, which is fast and useless. The paper gives that loss a
weight of 10 and a smoothing of 0.1.
"""

import itertools

import numpy as np

from specdec.errors import set_integer
from specdec.pytrees import pytree, static
from specdec.training.batches import Row
from specdec.training.objective import check_choice
from specdec.training.objectives.jacobi_tuning import JacobiTuning
from specdec.training.trajectories import Trajectory


@pytree
class Consistency(JacobiTuning):
    """Teaches a model to predict from a wrong Jacobi state what it would from a better one.

    The loss is KL(teacher || student), averaged from each state's first wrong token on, plus a
    next-token loss. The teacher is the model itself. It trains on the output of `collect`.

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
        set_integer(self, "states", 1)

    def lay_out_states(
        self,
        row: Row,
        trajectory: Trajectory,
        fixed_point: list[int],
        room: int,
        rng: np.random.Generator,
    ) -> None:
        is_local = self.teacher == "local"
        room = min(row.scored, room // (2 if is_local else 1))
        for index in self._draw(trajectory, rng):
            first, text = trajectory.wrong(index)[0], trajectory.text(index)[:-1]
            if (room := room - len(text[first:])) < 0:
                break
            students = row.add(text[first:], fixed_point[first])
            better = trajectory.text(index + 1) if is_local else trajectory.answer
            row.mark("state", students, row.add(better[first : len(text)], fixed_point[first]))

    def _draw(self, trajectory: Trajectory, rng: np.random.Generator) -> list[int]:
        """Passes that had something wrong, evenly over the answer, in random order."""
        unsettled = [i for i in range(len(trajectory.starts)) if trajectory.wrong(i)]
        blocks = itertools.groupby(
            unsettled, lambda i: trajectory.starts[i] // len(trajectory.states[i])
        )
        drawn = [i for _, passes in blocks for i in rng.permutation(list(passes))[: self.states]]
        return rng.permutation(drawn).tolist()
