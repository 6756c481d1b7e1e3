"""The scheduler in a thread of its own, which takes requests from any other."""

import atexit
import dataclasses
import itertools
import threading
import traceback
import weakref
from collections.abc import Hashable
from concurrent.futures import CancelledError
from typing import Any, Self

from specdec.contracts import Drafter, Model, Sampling, Verifier
from specdec.decoding import compiling, hosts, top_logprobs
from specdec.decoding.decode import make_decoder
from specdec.decoding.shared import SharedState
from specdec.errors import PromptTooLong, SpecdecError, check_integer, check_switch
from specdec.processors.batching import Layout
from specdec.prompting import inputs, sources
from specdec.runtime import inline, sizing, swapping, warming
from specdec.runtime.form import Form
from specdec.runtime.handle import RequestHandle
from specdec.runtime.request import REQUEST_OPTIONS, UNLIMITED, Options, check_options, one_prompt
from specdec.runtime.scheduler import Scheduler
from specdec.runtime.sequence import Sequence
from specdec.runtime.transcriptions import sequence_for
from specdec.storage import programs
from specdec.storage.memory import trim

_FEWEST_NEW_TOKENS = 1024


class Engine:
    """Decodes requests as they come, in one batch over one pool of KV cache pages.

    A request takes a row as soon as one is free. Its tokens depend only on its prompt, settings
    and seed. The work is done by a thread of the engine's own, which ends whenever it is idle.

    Args:
        target: The model whose output is wanted.
        drafter: As in `generate`.
        verifier: As in `generate`.
        batch_size: Rows decoded together.
        memory_bytes: For all that it keeps beside the weights and its programs. By default, a
            quarter to a half of what is free. On a CPU, only what is in use is touched.
        capacity: The most tokens of prompt and answer together. By default, the model's context,
            or what fits into `memory_bytes`. A higher one costs nothing until it is used.
        prefix_bytes: The most of that memory for cached prefixes, which give way to running
            requests in any case. 0 caches none.
        max_waiting: How many requests may wait for a row. Beyond that, `submit` raises
            `Engine.Full`. By default, there is no limit.
        shared: Keeps what the drafter learns, so that it can be saved or outlive the engine.
    """

    class Full(SpecdecError):
        """Too many requests are waiting."""

    def __init__(
        self,
        target: Model,
        *,
        drafter: Drafter | None = None,
        verifier: Verifier | None = None,
        batch_size: int = inline.DEFAULT_BATCH,
        memory_bytes: int | None = None,
        capacity: int | None = None,
        prefix_bytes: int | None = None,
        max_waiting: int | None = None,
        shared: SharedState | None = None,
    ) -> None:
        decoder = make_decoder(target, drafter, verifier)
        check_integer("batch_size", batch_size, 1)
        for name, value, lowest in (
            ("memory_bytes", memory_bytes, 1),
            ("capacity", capacity, 2),
            ("prefix_bytes", prefix_bytes, 0),
            ("max_waiting", max_waiting, 1),
        ):
            if value is not None:
                check_integer(name, value, lowest, 2**63)
        if hosts.spans_hosts(decoder):
            raise SpecdecError(
                "Requests would reach several hosts at different times, so an Engine runs on one. "
                "Call generate on every host."
            )
        self._given, limit = decoder, min(capacity or 2**30, target.max_context)
        self._decoder = decoder = swapping.settled(inline.on_devices(decoder))
        self.target, self.closed, self._max_waiting = target, False, max_waiting
        self.batch_size = batch_size + -batch_size % sizing.shards_of(decoder)
        # With a stage for each built-in processor, no request that uses them compiles anything.
        form = Form(self.batch_size, min(limit, 64), Layout.standard(target), top_logprobs.USUAL)
        has_text = target.info.tokenizer is not None
        form = dataclasses.replace(form, constrains=has_text, predicts=True, pauses=True)
        (self._blank,) = Options(Sampling(), 1).requests(target, [sources.blank(target, 1)])
        budget, sample = (
            memory_bytes or sizing.default_budget(decoder),
            sequence_for(decoder, self._blank, limit),
        )
        form, memory = sizing.fit(decoder, form, sample, budget, is_open=True)
        # Rows that grow take up to half of the pool's memory.
        grown = min(memory.longest, memory.tokens // 2)
        self.capacity = min(limit, max(min(form.capacity, memory.tokens), grown))
        self.memory_bytes = memory.budget
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._handles: dict[Sequence, RequestHandle] = {}
        self._arrived: list[Sequence] = []
        """Those that the scheduler does not have yet, as when they wait for an `update`."""
        self._cancelled: set[Sequence] = set()
        # Only the engine's thread changes it.
        self._scheduler = Scheduler(
            decoder, form, memory, is_open=True, prefix_bytes=prefix_bytes, shared=shared
        )
        _engines.add(self)

    @property
    def running(self) -> int:
        """How many requests have a row, or are being prefilled for one."""
        return self._scheduler.running

    @property
    def waiting(self) -> int:
        """How many requests are waiting for a row."""
        with self._lock:
            dropped = sum(not self._scheduler.is_running(x) for x in self._cancelled)
            return max(len(self._handles) - dropped - self.running, 0)

    def describe(self) -> str:
        """What it has room for, in a sentence."""
        memory = self._scheduler.batch.memory
        pool = f", {memory.tokens * self._scheduler.batch.shards:,} tokens in all" * bool(
            memory.pools
        )
        return (
            f"Memory for caches: up to {memory.budget / 2**30:,.2f} GiB, for {self.batch_size:,} "
            f"rows of up to {self.capacity:,} tokens{pool}."
        )

    def submit(
        self,
        prompt: inputs.Prompt,
        *,
        scope: Hashable = None,
        remember: bool = True,
        **options: Any,
    ) -> RequestHandle:
        """Queues a request, without waiting for the device.

        Args:
            prompt: A string, a list of token ids or a list of chat messages.
            scope: Any hashable value, such as a user's name. Requests of different scopes share
                no cached prefix and nothing that the drafter has learnt.
            remember: If False, it shares nothing that the drafter learns with any other request.
            **options: Those of `generate`, but for the ones that the engine takes.

        Raises:
            SpecdecError: For bad input, a full queue or a closed engine. Nothing is queued then.
        """
        listed = one_prompt("submit", prompt)
        check_options("submit", options, (*REQUEST_OPTIONS, "scope", "remember"))
        check_switch("remember", remember)
        try:
            hash(scope)
        except TypeError:
            raise SpecdecError(
                f"scope must be hashable, as a string is, not {scope!r:.60}."
            ) from None
        (request,) = Options(**options).requests(self.target, listed)
        length = max(len(request.prompt) + 1, sources.text_length(request.prompt))
        if length > self.capacity:
            raise PromptTooLong(
                f"The prompt has {length - 1:,} tokens, but this engine has room for "
                f"{self.capacity:,}, the answer included. Shorten it, or raise the engine's "
                "capacity and memory."
            )
        request, limit = dataclasses.replace(request, scope=scope, remember=remember), self.capacity
        if request.budget >= UNLIMITED and not self._scheduler.resumes:
            # It will hold all of its room from the start, so it gets a row's share.
            batch = self._scheduler.batch
            share = min(batch.form.capacity, batch.memory.tokens // batch.each)
            limit = min(limit, max(share, length + _FEWEST_NEW_TOKENS))
        with self._lock:
            if self._max_waiting is not None and self.waiting >= self._max_waiting:
                raise self.Full(f"{self._max_waiting:,} requests are waiting. Try again later.")
            return self._queue(sequence_for(self._decoder, request, limit))

    def update(self, *, target: Model | None = None, drafter: Drafter | None = None) -> None:
        """Gives later requests other weights, without compiling or waiting.

        Requests that were submitted before end with the old weights, and later ones start after
        them. Cached prefixes are dropped, and what the drafter has learnt stays.

        Args:
            target: A model of the same shapes and formats, as from `with_arrays`. Where the
                drafter holds the old target's arrays, as a self-draft does, it gets the new ones.
            drafter: One of the same classes and sizes.

        Raises:
            SpecdecError: For another form, or a closed engine. Nothing has changed then.
        """
        with self._lock:
            self._check_open()
            given = swapping.replaced(self._given, target, drafter)
            self._decoder = swapping.placed_like(given, self._decoder)
            self._given, self.target = given, given.target
            if self._thread is None:
                self._scheduler.use(self._decoder)

    def warm_up(self) -> None:
        """Compiles the batch's programs, so that the first requests need not wait for that."""

        def run(**wish: Any) -> None:
            like = dataclasses.replace(self._blank, **wish)
            for group in warming.blanks(self._scheduler, like, self.capacity, is_brief=bool(wish)):
                with self._lock:  # They must arrive together, to need that many rows.
                    handles = [self._queue(sequence) for sequence in group]
                for handle in handles:
                    handle.result()

        def guided() -> None:
            """Each takes another program for its rounds, and the first serves constraints too."""
            run(speculate=False)
            run(prediction=[0])

        programs.warm_up(run, guided)
        trim()

    def close(self) -> None:
        """Cancels the requests that have not ended, and frees the caches."""
        with self._lock:
            self.closed, thread, handles = True, self._thread, [*self._handles.values()]
        for handle in handles:
            handle.cancel()
        if thread is None:
            self._scheduler.release()
        elif thread is not threading.current_thread():
            thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self.closed:
            raise SpecdecError("This engine is closed. Make a new one.")

    def _queue(self, sequence: Sequence) -> RequestHandle:
        self._check_open()
        if self._thread is None:
            thread = threading.Thread(target=self._work, name="specdec", daemon=True)
            thread.start()  # It waits for the lock. If it cannot start, nothing has changed.
            self._thread = thread
        # A weak reference, so that a handle that is kept does not keep the sequence.
        reference = weakref.ref(sequence)
        handle = RequestHandle(sequence.request, lambda: self._withdraw(reference()))
        self._handles[sequence] = handle
        self._arrived.append(sequence)
        return handle

    def _withdraw(self, sequence: Sequence | None) -> None:
        with self._lock:
            if sequence is not None and sequence in self._handles:
                self._cancelled.add(sequence)

    def _work(self) -> None:
        while True:
            try:
                with self._lock:
                    if self.closed:
                        self._fail_all(CancelledError("The request was cancelled."))
                    arrived, cancelled = self._due(), [*self._cancelled]
                    if not self._handles:
                        self._thread = None
                        return
                self._take_turn(arrived, cancelled)
            except BaseException as error:  # Nobody may be left waiting for a thread that is gone.
                self._fail_all(error)

    def _due(self) -> list[Sequence]:
        """Takes the arrivals that have the scheduler's weights, which change only if it is idle."""
        scheduler, waiting = self._scheduler, [x for x in self._arrived if x not in self._cancelled]
        if not scheduler.is_busy:
            scheduler.use(waiting[0].decoder if waiting else self._decoder)
        due = [*itertools.takewhile(lambda x: x.decoder is scheduler.decoder, waiting)]
        self._arrived = waiting[len(due) :]
        return due

    def _take_turn(self, arrived: list[Sequence], cancelled: list[Sequence]) -> None:
        scheduler = self._scheduler
        for sequence in arrived:
            compiling.make_room()
            scheduler.add(sequence)
        for sequence in cancelled:
            scheduler.remove(sequence)
            self._forget(sequence)
        try:
            updated = scheduler.step(scheduler.streamed_rounds)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the caches.
            updated = scheduler.abandon(error)
        for sequence in updated:
            try:
                pieces = sequence.new_pieces()
            except Exception as error:  # A tokenizer may fail on this answer's tokens alone.
                pieces, sequence.error = [], error
                scheduler.remove(sequence)
            # Forgotten first, so that whoever sees the result also sees a free row.
            handle = self._forget(sequence) if sequence.has_ended else self._handles[sequence]
            if handle is not None:
                handle.publish(pieces, sequence.error)

    def _forget(self, sequence: Sequence) -> RequestHandle | None:
        with self._lock:
            self._cancelled.discard(sequence)
            return self._handles.pop(sequence, None)

    def _fail_all(self, error: BaseException) -> None:
        with self._lock:
            handles, self._handles, self._arrived, self._cancelled = self._handles, {}, [], set()
        self._scheduler.release()
        for handle in handles.values():
            handle.publish([], error)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A thread that is inside XLA when Python exits would abort the process."""
    for engine in list(_engines):
        engine.close()
