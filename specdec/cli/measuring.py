"""What `bench`, `estimate` and `tune` share."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from specdec.analysis import Workload
from specdec.analysis.bench import benchmarking
from specdec.cli import options
from specdec.errors import SpecdecError
from specdec.methods.setups import DRAFT_FIELDS, METHOD_FIELDS


def define(
    values: flags.FlagValues,
    *,
    max_new_tokens: int | None,
    limit: int | None = None,
    without: Sequence[str] = (),
) -> None:
    without = (*without, *METHOD_FIELDS, "coordinator", "processes", "process_id")
    options.define_setup(values, without, max_new_tokens=max_new_tokens, seed=0)
    values["seed"].help = "The same for every method."
    options.define_prompt_file(values)
    options.define(values, "integer", "per_category", "Sample this many of each category.")
    options.define(values, "integer", "limit", "Sample this many in all.", limit)


def workload(values: flags.FlagValues, turns: int | None = 1) -> Workload:
    if values["prompts"].value is None:
        raise SpecdecError("Give --prompts=FILE, with prompts like those that you will use.")
    per_category, limit = values["per_category"], values["limit"]
    return Workload(
        options.prompt_records(values),
        per_category=per_category.value,
        limit=None if per_category.present and not limit.present else limit.value,
        turns=turns,
    )


def take_drafts(fields: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """Removes the drafts from `fields`, for a command that chooses among them."""
    taken = {key: fields.pop(key) or () for key in DRAFT_FIELDS}
    return {key: tuple(v) if isinstance(v, list | tuple) else (v,) for key, v in taken.items()}


def without_method(fields: dict[str, Any]) -> dict[str, Any]:
    if chosen := [key for key in METHOD_FIELDS if key in fields]:
        raise SpecdecError(f"This command chooses the method, so drop {chosen[0]} from --config.")
    return fields


@contextlib.contextmanager
def progress() -> Iterator[benchmarking.Progress]:
    """A bar on a terminal, and a line for each step elsewhere."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step, done, total: options.note(f"{step}: {done} of {total}")
        return
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn())
    # Drawn only between steps, since a refreshing thread would disturb the timings.
    with Progress(*columns, TimeElapsedColumn(), console=console, auto_refresh=False) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda step, done, total: bar.update(
            task, description=step, completed=done, total=total, refresh=True
        )
