"""The one training loop."""

import contextlib
import functools
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array

from specdec import clock
from specdec.checkpoints.export import to_host
from specdec.checkpoints.training_state import Checkpoints
from specdec.decoding.decode import check_plugin
from specdec.errors import SpecdecError, check_type
from specdec.storage.identity import Flexible
from specdec.training import runs
from specdec.training.batches import Batch
from specdec.training.curves import plot_curves
from specdec.training.examples import Example, check_examples, check_recorded, data_identity
from specdec.training.objective import Metrics, Objective, Params
from specdec.training.placement import Placement
from specdec.training.progress import Progress, Reporter, Timer
from specdec.training.settings import Settings
from specdec.training.stream import Stream

CHECKPOINTS = "checkpoints"


def train(
    objective: Objective,
    examples: Sequence[Example],
    out: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    progress: Reporter | None = None,
) -> Path:
    """Trains into the folder `out`, which `specdec.load` or `drafters.load` then opens.

    The same call resumes a run that was stopped, and returns at once if it has finished.

    Raises:
        SpecdecError: For bad input, a folder that holds something else, or a non-finite loss.
    """
    check_type("settings", settings, Settings | None, "a Settings")
    check_type("progress", progress, Callable | None, "a function")
    settings = settings or Settings()
    identity = _identity(objective, examples, settings)
    placement = Placement(settings)
    stream = Stream(objective, examples, settings)
    with runs.claim(out, identity) as folder:
        if not runs.is_finished(folder):
            with contextlib.closing(Checkpoints(folder / CHECKPOINTS)) as checkpoints:
                run = _Run(objective, settings, placement, checkpoints)
                for report in _steps(run, stream, examples, folder, checkpoints):
                    if progress:
                        progress(report)
            _save(objective, run.state["params"], folder)
            if runs.is_writer():
                plot_curves(runs.read_metrics(folder), folder / "curves.png")
            runs.finish(folder)
        if runs.is_writer():
            shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    return folder


def export_checkpoint(
    objective: Objective,
    examples: Sequence[Example],
    run: str | os.PathLike[str],
    settings: Settings,
    out: str | os.PathLike[str],
) -> Path:
    """Writes the last checkpoint of an unfinished run as a folder that `specdec.load` opens."""
    identity = _identity(objective, examples, settings)
    check_type("run", run, str | os.PathLike, "a path")
    missing = SpecdecError(f"{run} has no checkpoint. A finished run opens with specdec.load.")
    if not Path(run, CHECKPOINTS).expanduser().is_dir():
        raise missing
    with (
        runs.claim(run, identity) as source,
        contextlib.closing(Checkpoints(source / CHECKPOINTS)) as checkpoints,
    ):
        if checkpoints.step is None:
            raise missing
        with runs.claim(out, {"exported step": checkpoints.step} | identity) as folder:
            state = _Run(objective, settings, Placement(settings), checkpoints).state
            _save(objective, state["params"], folder)
            runs.finish(folder)
    return folder


def step_seconds(objective: Objective, examples: Sequence[Example], settings: Settings) -> float:
    """What a step takes here, once it is compiled."""
    run = _Run(objective, settings, Placement(settings))
    stream = Stream(objective, examples, settings)

    def step() -> Metrics:
        batches = run.placement.batches(stream.take(0)[0])
        run.state, metrics = run.update(run.state, run.objective, batches, settings.seed, 1)
        return metrics

    return min(clock.timed(step)[1] for _ in range(3))


class _Run:
    """The arrays of a run, from its checkpoint if it has one."""

    def __init__(
        self,
        objective: Objective,
        settings: Settings,
        placement: Placement,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self.settings, self.placement = settings, placement
        self.objective = placement.weights(objective.frozen())
        params = placement.weights(objective.init(settings.seed))
        shardings = placement.of_weights(_start.eval_shape(settings, params))
        # Not donated, so that the caller's model survives the first step.
        self.state = jax.jit(_start, static_argnums=0, out_shardings=shardings)(settings, params)
        self.totals = dict.fromkeys(runs.TOTALS, 0.0)
        if checkpoints and checkpoints.step is not None:
            self.state, self.totals = checkpoints.restore([self.state, self.totals])
        # The settings are static, and not in a closure, so that equal runs share one program.
        update = jax.jit(
            _update, static_argnums=0, out_shardings=(shardings, None), donate_argnums=1
        )
        self.update = functools.partial(update, settings)


def _steps(
    run: _Run, stream: Stream, examples: Sequence[Example], folder: Path, checkpoints: Checkpoints
) -> Iterator[Progress]:
    settings, totals = run.settings, run.totals
    first, timer = int(totals["step"]) + 1, Timer(settings.steps)
    if runs.is_writer():
        runs.keep_metrics(folder, first - 1)
    for step in range(first, settings.steps + 1):
        watch = clock.Stopwatch()
        batches, count, tokens = stream.take(int(totals["examples"]))
        run.state, values = run.update(
            run.state, run.objective, run.placement.batches(batches), settings.seed, step
        )
        metrics = {name: float(value) for name, value in jax.device_get(values).items()}
        if not all(math.isfinite(metrics[name]) for name in ("loss", "gradient", "weights")):
            kept = checkpoints.step
            raise SpecdecError(
                f"The loss, its gradient or the weights are not finite at step {step}. "
                + (f"The checkpoint of step {kept} in {folder} is intact. " if kept else "")
                + "Lower learning_rate, and train into a new folder."
            )
        news = (1, count, tokens, watch.seconds, watch.cpu_seconds)
        totals = {name: totals[name] + new for name, new in zip(runs.TOTALS, news, strict=True)}
        is_due = step % settings.checkpoint_every == 0
        if is_due or step == settings.steps:
            metrics |= run.objective.inspect(run.state["params"], examples)
        if runs.is_writer():
            counts = {name: int(totals[name]) for name in runs.TOTALS[:3]}
            runs.append_metrics(folder, totals | counts | metrics)
        if is_due and step < settings.steps:
            checkpoints.save(step, [run.state, totals])
        yield timer.at(step, metrics)


@functools.partial(jax.jit, static_argnums=0)
def _start(settings: Settings, params: Params) -> dict[str, Any]:
    return {"params": params, "optimizer": settings.make_optimizer().init(params)}


def _update(
    settings: Settings,
    state: dict[str, Any],
    objective: Objective,
    batches: Batch,
    seed: Array,
    step: Array,
) -> tuple[dict[str, Any], Metrics]:
    params, count = state["params"], batches.tokens.shape[0]
    key = jax.random.fold_in(jax.random.key(seed), step)

    def gradient(index: int | Array) -> tuple[Params, Metrics]:
        def loss(params: Params) -> tuple[Array, Metrics]:
            batch = jax.tree.map(lambda x: x[index], batches)
            metrics = objective.loss(params, batch, jax.random.fold_in(key, index))
            return metrics["loss"], metrics

        return jax.grad(loss, has_aux=True)(params)

    if count == 1:
        gradients, metrics = gradient(0)
    else:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradient, 0))
        gradients, metrics = lax.fori_loop(
            0, count, lambda i, total: optax.tree.add(total, gradient(i)), zeros
        )
    updates, moments = settings.make_optimizer().update(gradients, state["optimizer"], params)
    params = optax.apply_updates(params, updates)
    norms = {"gradient": optax.tree.norm(gradients), "weights": optax.tree.norm(params)}
    return {"params": params, "optimizer": moments}, metrics | norms


def _identity(objective: Objective, examples: Sequence[Example], settings: Settings) -> dict:
    check_plugin("objective", objective, Objective, "specdec.training.NextToken(model)")
    if not isinstance(settings, Settings):
        raise SpecdecError(f"settings must be a training.Settings, not {settings!r:.60}.")
    check_examples(examples, objective.model)
    check_recorded(examples, objective.model)
    own, shared = (
        runs.identify(objective),
        {"data": data_identity(examples, objective.model)} | settings.identity(),
    )
    # A setting hides an objective's field of the same name, which runs of release 0.1.0 lack.
    return own | shared | {f"objective's {k}": Flexible(own[k]) for k in own if k in shared}


def _save(objective: Objective, params: Params, folder: Path) -> None:
    result = objective.result(jax.tree.map(to_host, params))
    if runs.is_writer():
        objective.save(jax.tree.map(np.asarray, result), folder)
