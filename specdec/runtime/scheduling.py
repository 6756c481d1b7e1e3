"""A batch on the device, and the checks that come before one."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh

from specdec.contracts import Cache, Drafter, Model, Verifier
from specdec.decoding import compiling, hosts, loop, parallel
from specdec.decoding.decode import make_decoder
from specdec.decoding.prefill import tentative_slots
from specdec.decoding.rounds import Plain
from specdec.decoding.stopping import Finish
from specdec.errors import SpecdecError, check_integer
from specdec.models.sharding import DATA, MODEL, mesh_of
from specdec.pytrees import tree_bytes
from specdec.results import Result
from specdec.runtime import inputs, processing, requests, rows, slices
from specdec.runtime.answers import Answer
from specdec.runtime.prefixes import Plan, Prefix, Prefixes
from specdec.runtime.processing import Provision
from specdec.runtime.requests import BatchFormat, Query
from specdec.storage import memory

DEFAULT_BATCH = 8
DEFAULT_TOKENS = requests.DEFAULT_TOKENS
_NEGLIGIBLE_BYTES = 1 << 24  # Asking for free memory would show in the time of so small a decode.


class Job:
    """One batch. Call `run`, or `start` and then `advance` until `finished`.

    A `Scheduler` takes smaller steps, and gives the rows that have ended to other answers.
    """

    def __init__(
        self,
        decoder: loop.Decoder,
        request: loop.Request,
        answers: Sequence[Answer] = (),
        provision: Provision | None = None,
    ) -> None:
        self.decoder, self.request = decoder, request
        self.answers = dict(enumerate(answers))
        """By row. The other rows are idle."""
        self._is_on_mesh = mesh_of(decoder) is not None
        self._state: Any = None
        self._taps: tuple[jax.Array, ...] = ()
        self._decoded: Any = None
        self._finish = np.full(len(request.budgets), Finish.RUNNING, np.int32)
        self._is_behind = False
        """Whether the host has ended a row that the device has yet to hear of."""
        self._provision = provision or Provision()
        self._has_processors = False

    @classmethod
    def of(cls, decoder: loop.Decoder, form: BatchFormat, answers: Sequence[Answer]) -> "Job":
        """A batch for answers whose queries are of one kind."""
        queries = [answer.query for answer in answers]
        settings: Any = {"sampling": queries[0].sampling, "eos_ids": queries[0].eos_ids}
        return cls(
            dataclasses.replace(decoder, **settings), form.pack(queries), answers, form.provision
        )

    def run(self) -> list[Result]:
        """Decodes to the end, in slices that last a moment, or one round with stop strings."""
        try:
            self.start()
            counts = slices.round_counts(self.decoder)
            while not self.finished:
                self.advance(1 if self.has_stops else next(counts))
        finally:
            self.release()
        return self.results()

    def start(self) -> None:
        """Prefills the prompts, and returns when that is done."""
        with compiling.announced():
            for _ in self.starting():
                pass
        self._taps = ()

    def starting(self, plan: Plan | None = None, joins: int = 0) -> Iterator[None]:
        """Prefills the prompts, with a pause after each slice. See `slices.starting`."""
        self._state, self._taps = yield from slices.starting(
            self.decoder, self.request, plan, joins
        )

    def advance(self, rounds: int) -> None:
        """Runs up to `rounds` more rounds, and returns when they are done."""
        with compiling.announced():
            updated = self.step(rounds)
        for answer in updated:
            if answer.error is not None:
                raise answer.error
        if self.finished:
            self.release()

    def step(self, rounds: int, until: int = 0) -> list[Answer]:
        """Also stops when only `until` rows run. Returns the answers that took part."""
        assert self._state is not None, "call start first"
        self._taps = ()
        if self._is_behind:
            self._state, self._is_behind = parallel.with_finish(self._state, self._finish), False
        self._provide()
        if self._is_on_mesh:
            self._state, decoded = parallel.advance(self.decoder, self._state, rounds)
        else:
            self._state, decoded = loop.advance(self.decoder, self._state, rounds, until)
        lengths, finish = jax.device_get((decoded.lengths, decoded.finish))
        self._decoded, self._finish, running = decoded, np.array(finish), self.running
        for row, answer in running.items():
            answer.update(decoded, row, lengths[row], finish[row])
        self.end([row for row, answer in running.items() if answer.has_ended])
        return list(running.values())

    def end(self, ended: Sequence[int]) -> None:
        """Stops these rows before the next slice."""
        if still := [row for row in ended if self._finish[row] == Finish.RUNNING]:
            self._finish[still] = Finish.STOP
            self._is_behind = True

    def release(self) -> None:
        """Frees the caches, which after Ctrl-C a notebook's traceback would keep alive."""
        self._state, self._taps = None, ()

    def widened(self, form: BatchFormat) -> "Job":
        """An idle batch that can `take` started jobs of one row, like this one."""
        query = self.answers[0].query
        batch = Job(self.decoder, form.pack([query]), (), form.provision)
        batch._state = rows.repeated(self._as_row(form), form.rows)
        batch.end(range(form.rows))
        return batch

    def take(self, other: "Job", form: BatchFormat) -> None:
        """Moves the answer of a started job of one row into an idle row."""
        row = next(row for row in range(form.rows) if row not in self.answers)
        self.answers[row], self._finish[row] = other.answers[0], Finish.RUNNING
        self._state = rows.with_row(processing.detached(self._state), other._as_row(form), row)
        self._has_processors = False

    def moved(self, row: int, decoder: loop.Decoder, form: BatchFormat, kept: Prefixes) -> "Job":
        """A job of one row that goes on with a running answer. Either drafter may be `Plain`."""
        job = Job.of(decoder, form.one_row, [self.answers[row]])
        job._state = self._taken(row, kept)
        if isinstance(decoder.drafter, Plain):
            job._state = dataclasses.replace(job._state, drafter=None)
        elif isinstance(self.decoder.drafter, Plain):
            job._state = slices.with_new_drafter(decoder, job.request, job._state)
        return job

    def keep_prompt(self, kept: Prefixes, *, copy: bool) -> None:
        """Offers the caches of a job of one row that has just started. Copy them if it will run."""
        take = self._copy if copy else self._taken
        self._keep(kept, self.answers[0].query.prompt, lambda: take(0, kept))

    def keep_text(self, kept: Prefixes, row: int) -> None:
        """Offers a row's caches after its last slice. They may run past a stop string."""
        if not self.decoder.drafter.taps:  # The answer's hidden states are not kept.
            length = np.asarray(self._decoded.lengths)[row]
            added = np.asarray(self._decoded.tokens)[row, :length].tolist()
            text = [*self.answers[row].query.prompt, *added]
            self._keep(kept, text, lambda: self._taken(row, kept))

    def recycle(self, kept: Prefixes) -> None:
        """Gives up the cache of a job of one row, unless that has been kept."""
        if self._state is not None:
            kept.recycle(self._taken(0, kept).cache, self._capacity)

    @property
    def running(self) -> dict[int, Answer]:
        return {row: answer for row, answer in self.answers.items() if not answer.has_ended}

    @property
    def has_stops(self) -> bool:
        return any(answer.query.stops for answer in self.running.values())

    @property
    def finished(self) -> bool:
        return bool((self._finish != Finish.RUNNING).all())

    def length(self, row: int) -> int:
        """How many tokens the row's answer has so far."""
        return self.answers[row].length if row in self.answers else 0

    def tokens(self, row: int) -> list[int]:
        return self.answers[row].tokens()

    def results(self) -> list[Result]:
        return [answer.result() for answer in self.answers.values()]

    def whole_request(self) -> loop.Request:
        """`request` with the running answers' processors, which prefill does without."""
        queries = {row: answer.query for row, answer in self.running.items()}
        return self._provision.added_to(self.request, queries)

    def _provide(self) -> None:
        is_needed = self._provision.is_needed([answer.query for answer in self.running.values()])
        if is_needed and not self._has_processors:
            self._state = processing.attached(self.decoder, self.whole_request(), self._state)
        elif self._has_processors and not is_needed:
            self._state = processing.detached(self._state)
        self._has_processors = is_needed

    def _as_row(self, form: BatchFormat) -> loop.LoopState:
        return dataclasses.replace(self._state, settings=form.settings([self.answers[0].query]))

    @property
    def _capacity(self) -> int:
        return self.request.prompts.tokens.shape[1]

    def _taken(self, row: int, kept: Prefixes) -> loop.LoopState:
        """A row's state for the caller to own. A job of one row cannot run again after that."""
        if len(self._finish) > 1:
            return self._copy(row, kept)
        state, self._state = processing.detached(self._state), None
        return state

    def _copy(self, row: int, kept: Prefixes) -> loop.LoopState:
        spare = kept.spare(self.decoder.prefiller(self._capacity), self._capacity)
        state = dataclasses.replace(processing.detached(self._state), settings=None)
        return rows.row_of(state, row, spare)

    def _keep(self, kept: Prefixes, text: Sequence[int], take: Callable[[], Any]) -> None:
        tokens = np.array(text[:-1])  # No cache holds the text's last token.
        fits = tree_bytes(self._state.cache) // len(self._finish) < kept.budget
        if fits and kept.lacks(tokens, self._capacity):
            state = take()
            drafter = state.drafter if slices.continues(self.decoder.drafter) else None
            kept.add(Prefix(tokens, self._capacity, state.cache, self._taps, drafter))


def prepare(
    target: Model,
    prompts: Sequence[Any],
    *,
    drafter: Drafter | None = None,
    verifier: Verifier | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> tuple[loop.Decoder, list[Query]]:
    """Checks the options of `generate`, and makes all hosts agree on the seeds."""
    decoder = make_decoder(target, drafter, verifier)
    if batch_size is not None:
        check_integer("batch_size", batch_size, 1)
    queries = requests.check(target, prompts, **options)
    if hosts.spans_hosts(decoder):
        summary = [(x.prompt, x.budget, x.sampling, x.eos_ids.tolist(), x.stops) for x in queries]
        checksums = list(map(processing.checksums, queries))
        hosts.check_same_on_hosts(decoder, (summary, checksums, batch_size))
        seeds = hosts.from_first_host(decoder, np.array([x.seed for x in queries], np.uint64))
        pairs = zip(queries, seeds.tolist(), strict=True)
        queries = [dataclasses.replace(query, seed=seed) for query, seed in pairs]
    return on_devices(decoder), queries


def on_devices(decoder: loop.Decoder) -> loop.Decoder:
    mesh = cast(Mesh | None, mesh_of(decoder))
    return decoder if mesh is None else parallel.spread(decoder, mesh)


def format_for(
    decoder: loop.Decoder, queries: Sequence[Query], batch_size: int | None
) -> BatchFormat:
    """A batch with room for the longest of these queries."""
    capacity = inputs.bucket(decoder.target, max(query.size for query in queries))
    batch = batch_size or min(len(queries), DEFAULT_BATCH * _shards(decoder))
    return checked_format(decoder, batch, capacity, Provision.of(queries))


def checked_format(
    decoder: loop.Decoder, batch: int, capacity: int, provision: Provision
) -> BatchFormat:
    """Pads the batch to fill a mesh's shards, and checks that it fits in memory."""
    batch += -batch % _shards(decoder)
    check_memory(decoder.target, batch, capacity, decoder.drafter.slots)
    return dataclasses.replace(BatchFormat.of(decoder, batch, capacity), provision=provision)


def _shards(decoder: loop.Decoder) -> int:
    mesh = mesh_of(decoder)
    return 1 if mesh is None else mesh.shape[DATA]


def plan(target: Model, prompts: Sequence[Any], **options: Any) -> Iterator[Job]:
    """Whole batches of one shape, in order, for measuring. Takes the options of `generate`."""
    decoder, queries = prepare(target, prompts, **options)
    form = format_for(decoder, queries, options.get("batch_size"))

    def jobs() -> Iterator[Job]:
        for _, alike in itertools.groupby(queries, form.kind):
            while batch := list(itertools.islice(alike, form.rows)):
                yield Job.of(decoder, form, [Answer(decoder, query) for query in batch])

    compiling.make_room()
    return jobs()


REQUEST_OPTIONS = tuple(inspect.signature(requests.check).parameters)[2:]
_OPTIONS = ("drafter", "verifier", *REQUEST_OPTIONS, "batch_size")


def single_job(caller: str, target: Model, prompt: inputs.Prompt, options: dict[str, Any]) -> Job:
    listed = one_prompt(caller, prompt)
    check_options(caller, options)
    return next(plan(target, listed, **options))


def one_prompt(caller: str, prompt: inputs.Prompt) -> list[Any]:
    """The prompt, as a list of one."""
    listed, single = inputs.as_list(prompt)
    if not single:
        raise SpecdecError(f"{caller} takes one prompt. Use generate for a list of them.")
    return listed


def check_options(caller: str, options: Mapping[str, Any], known: Sequence[str] = _OPTIONS) -> None:
    """Refuses an unknown keyword. By default, those of `generate` are known."""
    if unknown := sorted(options.keys() - known):
        raise SpecdecError(f"{caller} has no option {unknown[0]!r}. It has {', '.join(known)}.")


def check_memory(target: Model, batch: int, capacity: int, slots: int = 0) -> None:
    """Refuses a batch whose target's cache and logits alone would not fit."""
    cache = _empty_cache.eval_shape(target, batch, capacity, tentative_slots(capacity, slots))
    loop_bytes = batch * (32 * capacity + 4 * (slots + 1) * target.vocab_size)
    needed = loop_bytes + tree_bytes(cache)
    if needed < _NEGLIGIBLE_BYTES:
        return
    mesh = cast(Mesh | None, mesh_of(target))
    if mesh is not None and jax.default_backend() != "cpu":
        leaves = [leaf for leaf in jax.tree.leaves(target) if isinstance(leaf, jax.Array)]
        is_split = any(not leaf.is_fully_replicated for leaf in leaves)
        needed //= mesh.shape[DATA] * (mesh.shape[MODEL] if is_split else 1)
    available = memory.available_bytes()
    if available is not None and needed > available:
        raise SpecdecError(
            f"The cache for {batch:,} rows of {capacity:,} tokens needs {needed / 1e9:,.1f} GB, "
            f"and {available / 1e9:,.1f} GB is available. Lower batch_size or max_new_tokens."
            + memory.advice()
        )


@jax.jit(static_argnums=(1, 2, 3))
def _empty_cache(model: Model, batch: int, capacity: int, slots: int) -> Cache:
    """Under `jit` only so that each shape is traced once."""
    return model.init_cache(batch, capacity, slots)
