"""Continuous batching over a pool of pages. `generate`, `stream` and `Engine` all run this."""

import collections
import dataclasses
import functools
import itertools
import time
from typing import Any

from specdec.contracts import State
from specdec.decoding import compiling, hosts
from specdec.decoding.loop import Decoder
from specdec.decoding.shared import UNHEARD, SharedState
from specdec.decoding.slices import SLICE_TOKENS
from specdec.decoding.stopping import Finish
from specdec.errors import check_type
from specdec.models.sharding import mesh_of
from specdec.prompting import inputs
from specdec.runtime import sizing
from specdec.runtime.allocation import Allocation
from specdec.runtime.batch import Batch
from specdec.runtime.form import Form
from specdec.runtime.sequence import Sequence
from specdec.runtime.turns import Pace, Prefill

_LOOKAHEAD = 32
_TURN_SECONDS = 0.2
"""Of an engine's prefill. The running rows then get a quarter as long, or one round."""
_SLICE_SECONDS, _ROUNDS_ON_HOSTS = 0.5, 16
_STREAMED_ROUNDS = 4


class Scheduler:
    """Takes each sequence from `waiting` through a `Prefill` into a row. It has no thread.

    Args:
        decoder: The plug-ins.
        form: What the batch is compiled for. It widens when a request needs more.
        memory: What `sizing.fit` made of that form.
        is_open: Whether more sequences may be added while it runs.
        prefix_bytes: A limit for the cached prefixes, within `memory`.
        shared: Where the drafter's shared state outlives this scheduler.
    """

    def __init__(
        self,
        decoder: Decoder,
        form: Form,
        memory: sizing.Memory,
        *,
        is_open: bool = False,
        prefix_bytes: int | None = None,
        shared: SharedState | None = None,
    ) -> None:
        self.decoder, self._usual, self._is_open = decoder, form, is_open
        self._prefix_bytes, target = prefix_bytes, decoder.target
        # Whether a sequence can be prefilled again, and then goes on as if nothing had happened.
        self.resumes = decoder.gives_plain_tokens and target.exact and not target.has_encoder
        self.resumes &= is_open or not memory.has_reports
        self.waiting: collections.OrderedDict[Sequence, None] = collections.OrderedDict()
        self._entering: list[Prefill] = []
        self._rows: dict[int, Sequence] = {}
        self._active: dict[Sequence, None] = {}
        """Those that are entering or have a row, the oldest first."""
        self._working: list[Sequence] = []
        """Those of the latest call to the device, which a failure is blamed on."""
        check_type("shared", shared, SharedState | None, "a specdec.SharedState")
        self._lent, self._shared = shared, shared or SharedState()
        self._reset(form, memory)
        self._bind()
        is_timed = not hosts.spans_hosts(decoder)
        seconds = (_TURN_SECONDS if is_open else _SLICE_SECONDS) if is_timed else None
        self._tokens = Pace.of_prefill(decoder, form.capacity, seconds)
        self._rounds = Pace(1 if is_timed else _ROUNDS_ON_HOSTS, seconds)
        self._turns, self._next_turn, self._is_filling = 0, 0.0, False
        self.preemptions = 0

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self._active)

    @property
    def running(self) -> int:
        return len(self._active)

    @property
    def streamed_rounds(self) -> int:
        """A call to the device costs milliseconds, so quick rounds share one, but not a first."""
        may_enter = self.waiting and self.running < self.batch.form.rows
        if may_enter or any(x.request.stops or not x.tokens for x in self._active):
            return 1
        return min(max(int(_TURN_SECONDS * self._rounds.rate), 1), _STREAMED_ROUNDS)

    def is_running(self, sequence: Sequence) -> bool:
        return sequence in self._active

    def add(self, sequence: Sequence) -> None:
        if not self.is_busy:  # What earlier requests needed of the form no longer costs anything.
            self._reform(dataclasses.replace(self._usual, capacity=self.batch.form.capacity))
        if sequence.request.remember:
            sequence.scope_number = self._shared.number_of(sequence.request.scope)
        else:
            mixes = self.batch.memory.mixes_scopes
            sequence.scope_number = self._shared.new_number() if mixes else UNHEARD
        self.waiting[sequence] = None

    def use(self, decoder: Decoder) -> None:
        """Takes other weights while it is not busy. Prefixes go, and the shared states stay."""
        if decoder is not self.decoder:
            self.decoder, self._working = decoder, []
            self.batch.use(decoder)
            self._bind()
            self.allocation = Allocation(self.batch, self._prefix_bytes)

    def remove(self, sequence: Sequence) -> None:
        """Drops a sequence, wherever it is."""
        if sequence in self._active:
            self._preempt(sequence)
        self.waiting.pop(sequence, None)

    def step(self, rounds: int | None = None) -> list[Sequence]:
        """Prefills, and runs a slice. Returns the sequences that took part in that.

        With `rounds`, someone is waiting for each token, so prefill takes one turn. Without, it
        first fills the batch, and the slice is sized by the clock.
        """
        if rounds is None:
            self.prefill()
        elif not self._rows or time.perf_counter() >= self._next_turn:
            began = time.perf_counter()
            self.prefill(until=began + _TURN_SECONDS / 2)
            self._next_turn = began + (time.perf_counter() - began) * 1.25
        return self.decode(rounds) if self._rows else []

    def prefill(self, until: float | None = None) -> None:
        """Fills the free rows, or else works on one prompt for about so long."""
        if self._is_open:  # Wider passes are faster, but would stall the running rows.
            self._tokens.aim(_TURN_SECONDS if self._rows else _SLICE_SECONDS)
        with compiling.announced():
            self._is_filling = True
            while self._admit():
                # The shortest goes first, but the oldest must not starve.
                self._turns += 1
                entry = min(self._entering, key=lambda x: x.left * (self._turns % 4 > 0))
                self._working = [*entry.sequences.values()]
                for _ in entry.calls:
                    if until and time.perf_counter() > until:
                        return
                self._seat(entry)
                if until:
                    return
            self._is_filling = False

    def decode(self, rounds: int | None = None) -> list[Sequence]:
        """Runs up to so many rounds. Returns the sequences that took part."""
        if rounds is None:
            rounds = 1 if any(x.request.stops for x in self._rows.values()) else self._rounds.size
        # The host drafts from a prediction, for one round at a time.
        predicts = any(x.prediction for x in self._rows.values())
        rounds = min(rounds, 1 if predicts else SLICE_TOKENS + 1)
        self._make_room(SLICE_TOKENS * (rounds > 1))
        if not self._rows:
            return []
        with compiling.announced():
            self._working = [*self._rows.values()]
            if self._runs_narrow(len(self._rows)) and self.batch.width > 1:
                self.batch.state, self._rows = (
                    self.batch.extract(*self._rows),
                    {0: self._working[0]},
                )
            rows, turn = self._rows_in_turn()
            began, hurries = time.perf_counter(), bool(self.waiting)
            # While a burst fills the batch, a draft model must not start on rows that it will drop.
            joins = (self._others() + 1 - len(self._rows)) * self._is_filling
            with self._shared.lock:
                shared = self._take_shared(turn)
                bounds = rounds, hurries, joins
                news, shared = self.batch.advance(rows, shared, *bounds, self._is_open)
                self._put_shared(turn, shared)
            self._rounds.note(int(news.rounds.max()), began)
            for row, sequence in rows.items():
                sequence.update(news, row)
            ended = {row: x for row, x in rows.items() if x.has_ended or news.finish[row]}
            # Before any of them leaves, so that `abandon` finds them all if a program fails.
            for row, sequence in ended.items():
                sequence.report = self.batch.report(row)
                self._cache_row(row)
        for sequence in ended.values():
            if sequence.finish == Finish.NOT_FINITE:
                self.allocation.pools[sequence.shard].clear()
            self._leave(sequence)
            if sequence.go_on():
                self._put_back(sequence)
        return [*rows.values()]

    def abandon(self, error: BaseException) -> list[Sequence]:
        """After `step` has raised: fails the sequences whose state is lost, and returns them."""
        batch, lost = self.batch, self._working
        is_ruined = not batch.is_intact
        if is_ruined or any(sequence in lost for sequence in self._rows.values()):
            lost += [x for x in self._active if x not in lost and x.tokens and not self.resumes]
            batch.state = None
            for sequence in reversed([*self._active]):
                self._preempt(sequence)
        for sequence in lost:
            self.remove(sequence)
            sequence.error = error
        if is_ruined:
            self._reset(batch.form, batch.memory)
        self._working = []
        return lost

    def release(self) -> None:
        """Forgets everything. After Ctrl-C, a notebook's traceback would keep the caches alive."""
        for held in (self.waiting, self._entering, self._rows, self._active):
            held.clear()
        self._shared = self._lent or SharedState()
        self.batch.release()
        self.allocation = Allocation(self.batch, self._prefix_bytes)

    @property
    def _next(self) -> list[Sequence]:
        return [*itertools.islice(self.waiting, _LOOKAHEAD)]

    def _reset(self, form: Form, memory: sizing.Memory) -> None:
        self.batch = Batch(self.decoder, form, memory)
        self.allocation = Allocation(self.batch, self._prefix_bytes)

    def _bind(self) -> None:
        decoder, layout = self.decoder, self.batch.memory.shared
        if self._lent is not None and layout is not None:
            self._lent.bind(decoder.target, decoder.drafter, (layout, mesh_of(decoder)))

    def _reform(self, form: Form) -> None:
        if form != self.batch.form:
            self.batch.form, self.batch.state = form, None

    def _admit(self) -> bool:
        """Starts the prefills that there is room for. Returns whether any is under way."""
        while len(self._entering) < (sizing.ENTERING if self._is_open else 1):
            entry = Prefill()
            for sequence in self._next:
                self._working = [sequence]
                if (
                    self.running == self.batch.form.rows
                    or len(entry.sequences) == self.batch.shards
                ):
                    break
                if self._follows_another(sequence):
                    continue
                if not (self._suits(sequence, entry) and self._place(sequence, entry)):
                    break
            if not entry.sequences:
                break
            self._entering.append(entry)
            self._working = [*entry.sequences.values()]
            shared = functools.partial(self._shared_of, self._turn_of(self._working[0]))
            cache = self.allocation.cache
            entry.calls = entry.run(self.batch, self._tokens, shared, self._others, cache)
            next(entry.calls)
        return bool(self._entering)

    def _follows_another(self, sequence: Sequence) -> bool:
        """Whether it had better wait for a prompt that is being prefilled, and reuse that."""
        entering = (x for x in self._active if x not in self._rows.values())
        return any(self.allocation.gain(sequence, x) > x.text_length // 2 for x in entering)

    def _suits(self, sequence: Sequence, entry: Prefill) -> bool:
        """Widens the form if need be. The running rows then start again, or else end first."""
        old, memory = self.batch.form, self.batch.memory
        form, tokens = old.widened([sequence.request]), self._reach(sequence, 1)
        if form == old and tokens <= old.capacity:
            return True
        if entry.sequences or (
            self._active and not (self.resumes and form.sampling == old.sampling)
        ):
            return False
        if tokens > old.capacity:
            capacity = min(inputs.bucket(self.decoder.target, 2 * tokens), sequence.limit)
            wanted = dataclasses.replace(form, capacity=capacity)
            form, memory = sizing.fit(self.decoder, wanted, sequence, memory.budget, is_open=True)
        for other in reversed([*self._active]):
            self._preempt(other)
        if tokens > old.capacity:
            self._reset(form, memory)
        self._reform(form)
        return True

    def _place(self, sequence: Sequence, entry: Prefill) -> bool:
        party = sequence.request.scope, self._turn_of(sequence)
        if any((x.request.scope, self._turn_of(x)) != party for x in entry.sequences.values()):
            return False
        counts, batch = collections.Counter(x.shard for x in self._active), self.batch
        free = [shard for shard in range(batch.shards) if counts[shard] < batch.each]
        shards = [shard for shard in free if shard not in entry.sequences]
        if not self.allocation.place(
            sequence, self._reach(sequence, 0), entry, shards, self._active
        ):
            return False
        self._active[sequence] = self.waiting.pop(sequence)
        marks = self.allocation.marks(sequence, self._next, self._is_open)
        reused = entry.reuse.get(sequence.shard, (0,))[0]
        entry.marks += [(mark, sequence.shard) for mark in marks if mark > reused]
        return True

    def _reach(self, sequence: Sequence, tokens: int) -> int:
        """The length to have room for. What cannot be preempted needs all of its room at once."""
        return min(sequence.text_length + tokens, sequence.size) if self.resumes else sequence.size

    def _others(self) -> int:
        return min(self.running + len(self.waiting), self.batch.form.rows) - 1

    def _runs_narrow(self, count: int) -> bool:
        """The CPU kernels skip idle rows, but what XLA does around them goes by the shapes."""
        is_free = self.decoder.target.skips_dead_tokens and self.decoder.gives_plain_tokens
        is_alone = count == self.running == 1 and not self.waiting
        return self._is_open and is_free and is_alone and self.batch.shards == 1

    def _seat(self, entry: Prefill) -> None:
        batch, each = self.batch, self.batch.each
        for sequence in entry.sequences.values():
            is_wanted = self._is_open or any(
                self.allocation.gain(x, sequence) > 0 for x in self._next
            )
            if is_wanted and self.allocation.can_cache(sequence):
                self._cache(sequence, batch.copied(entry.state))
        rows = {
            shard: next(row for row in itertools.count(shard * each) if row not in self._rows)
            for shard in entry.sequences
        }
        if not self._rows and (each == 1 or self._runs_narrow(1)):
            batch.state = entry.state
        else:
            self._working += self._rows.values()
            batch.insert(entry.state, rows)
        self._entering.remove(entry)
        self._rows |= {rows[shard]: sequence for shard, sequence in entry.sequences.items()}

    def _cache_row(self, row: int) -> None:
        sequence = self._rows[row]
        is_wanted = sequence.tokens and (self._is_open or not sequence.has_ended)
        if is_wanted and self.batch.state is not None and self.allocation.can_cache(sequence):
            self._cache(sequence, self.batch.extract(row))

    def _cache(self, sequence: Sequence, narrow: Any) -> None:
        snapshot = narrow.cache, self.decoder.drafter.kept(narrow.drafter)
        self.allocation.cache(sequence, sequence.text_length - 1, snapshot)

    def _make_room(self, tokens: int) -> None:
        """Gives each row pages for so many more tokens. In a full pool, the youngest give way."""
        for sequence in [x for x in self._active if x in self._rows.values()]:
            self._working = [sequence]
            reach = min(self._reach(sequence, tokens), self.batch.form.capacity)
            while sequence in self._active and not self.allocation.grow(sequence, reach):
                self._preempt([x for x in self._active if x.shard == sequence.shard][-1])
                self.preemptions += 1

    def _turn_of(self, sequence: Sequence) -> int:
        """A slice has one shared state. Unless that can serve all scopes, they take turns."""
        return 0 if self.batch.memory.mixes_scopes else sequence.scope_number

    def _rows_in_turn(self) -> tuple[dict[int, Sequence], int]:
        turn = self._turn_of(next(iter(self._rows.values())))
        rows = {row: x for row, x in self._rows.items() if self._turn_of(x) == turn}
        self._rows = {row: x for row, x in self._rows.items() if row not in rows} | rows
        return rows, turn

    def _take_shared(self, turn: int) -> State:
        most = self.batch.memory.scopes
        return self._shared.take(turn, most, self.batch.new_shared) if most else None

    def _put_shared(self, turn: int, state: State) -> None:
        if state is not None:
            self._shared.put(turn, state)

    def _shared_of(self, turn: int) -> State:
        with self._shared.lock:
            self._put_shared(turn, state := self._take_shared(turn))
        return state

    def _preempt(self, sequence: Sequence) -> None:
        """Sends it back to the head of the queue. What it has written stays cached for a while."""
        leaving = [sequence] * (sequence in self._active)
        for entry in [x for x in self._entering if sequence in x.sequences.values()]:
            self._entering.remove(entry)
            leaving = [*entry.sequences.values()]
        for row in [row for row, other in self._rows.items() if other is sequence]:
            self._cache_row(row)
        for each in reversed(leaving):
            self._leave(each)
            self._put_back(each)

    def _leave(self, sequence: Sequence) -> None:
        self._rows = {row: other for row, other in self._rows.items() if other is not sequence}
        self.allocation.release(sequence)
        del self._active[sequence]

    def _put_back(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
