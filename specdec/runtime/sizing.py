"""Divides one budget of memory among the rows, the pool of pages and the cached prefixes."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specdec import ops
from specdec.contracts import Model
from specdec.decoding import hosts, paging
from specdec.decoding.loop import Decoder
from specdec.decoding.state import Inputs
from specdec.errors import SpecdecError
from specdec.models.sharding import DATA, MODEL, mesh_of
from specdec.ops.pages import PAGE
from specdec.ops.platforms import kernel_backend, platform
from specdec.pytrees import tree_bytes
from specdec.runtime.form import Form
from specdec.runtime.guidance import PREDICTED
from specdec.runtime.sequence import Sequence
from specdec.storage import memory as system

ENTERING = 4
"""How many prefills of an engine take turns."""
_MOST_PREFIXES = 256
"""Every prompt is compared with all of them."""
_MOST_SCOPES = 64
_ODD_ROWS = 23
"""A batch size that no other axis is likely to have."""
_SMALL_BYTES = 1 << 26


class _Process:
    budget = 0


class _Survey(NamedTuple):
    """The shapes of what the plug-ins keep. Only the pools have no rows."""

    pools: paging.Pools
    rows: Any
    snapshot: Any
    shared: Any
    rewound: Any
    reports: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Memory:
    """How a scheduler spends its budget. Pages and prefixes are counted for one shard of `data`."""

    budget: int
    pages: int
    page_bytes: int
    prefixes: int
    snapshot_bytes: int
    """What a prefix holds beside its pages."""
    scopes: int
    """How many shared states are kept. 0 if the drafter has none."""
    row_bytes: int
    longest: int
    """The capacity up to which the rows could grow."""
    pools: paging.Pools = dataclasses.field(repr=False)
    """Their shapes, for a single page."""
    rewinds: bool
    """Whether the target can continue from any token of a cached text, or only from its end."""
    has_reports: bool
    mixes_scopes: bool = True
    """Whether rows of different scopes can run together."""
    shared: Any = dataclasses.field(default=None, repr=False)
    """The shapes of a shared state."""

    @property
    def margin(self) -> int:
        """How many entries beyond its text a row may write."""
        return max((pool[0].pool.slots for pool in self.pools.values()), default=0)

    @property
    def tokens(self) -> int:
        """The longest text that the pool can hold."""
        return self.pages * PAGE - self.margin if self.pools else 2**30

    def pages_for(self, tokens: int) -> int:
        return -(-(tokens + self.margin) // PAGE) if self.pools else 0


def shards_of(decoder: Decoder) -> int:
    mesh = mesh_of(decoder)
    return 1 if mesh is None else mesh.shape[DATA]


def is_lazy(decoder: Decoder) -> bool:
    """Whether a pool can be reserved without touching it. Accelerators read unused values."""
    mesh = mesh_of(decoder)
    is_whole = mesh is None or mesh.shape[MODEL] == 1
    return ops.native_available() and is_whole and platform() == "cpu"


def free_bytes(target: Model) -> int:
    """The memory that is left on all devices, without what the `model` axis holds twice."""
    free, mesh = system.available_bytes() or 1 << 32, mesh_of(target)
    if mesh is not None and jax.default_backend() != "cpu":  # CPU devices share one memory.
        free *= mesh.size if getattr(target, "is_split", False) else mesh.shape[DATA]
    return int(hosts.from_first_host(target, np.array([free], np.int64))[0])


def default_budget(decoder: Decoder) -> int:
    """About half of what is free. It sets the shapes of programs, so it changes in rare steps."""
    free = free_bytes(decoder.target)
    if not _Process.budget <= free < 8 * _Process.budget:
        _Process.budget = 1 << max(free // 2, 1).bit_length() - 1
    half = _Process.budget
    return half if jax.default_backend() != "cpu" or is_lazy(decoder) else min(half, 1 << 31)


def check_rows(target: Model, rows: int, tokens: int) -> None:
    """Refuses a batch whose target's cache alone would not fit, before anything is timed on it."""
    needed = rows * tree_bytes(jax.eval_shape(lambda x: x.init_cache(1, tokens, 1), target))
    if needed > _SMALL_BYTES and needed > (free := free_bytes(target)):
        raise _too_large(rows, tokens, needed, free, " or max_new_tokens.")


def _too_large(rows: int, tokens: int, needed: int, most: int, advice: str) -> SpecdecError:
    return SpecdecError(
        f"The caches for {rows:,} rows, with texts of up to {tokens:,} tokens, need "
        f"{needed / 1e9:,.2f} GB, and {most / 1e9:,.2f} GB is available. Lower batch_size{advice}"
        + system.advice()
    )


def fit(
    decoder: Decoder, form: Form, sample: Sequence, budget: int | None, *, is_open: bool
) -> tuple[Form, Memory]:
    """The form with at least its own capacity, and its memory.

    Args:
        decoder: The plug-ins.
        form: What is needed.
        sample: Any of the requests.
        budget: By default, what the rows can use, as far as that is free.
        is_open: Whether requests may come that are not known yet.
    """
    target, shards, needed = decoder.target, shards_of(decoder), form.capacity
    rows = form.rows + shards * (ENTERING if is_open else 1) * (form.rows > shards)
    spare = budget // 2 // rows if budget else _SMALL_BYTES
    form = dataclasses.replace(
        form, capacity=max(needed, min(_roomy(target, is_open), sample.limit))
    )
    survey, row_bytes, snapshot_bytes = _surveyed(decoder, form, sample)
    while row_bytes > spare and form.capacity > needed:
        halvings = math.ceil(math.log2(row_bytes / max(spare, 1)))
        shorter = dataclasses.replace(form, capacity=max(needed, form.capacity >> halvings))
        found = _surveyed(decoder, shorter, sample)
        if found[1] > 0.8 * row_bytes:  # As with a recurrent state, which is large at any length.
            break
        form, (survey, row_bytes, snapshot_bytes) = shorter, found
    memory = Memory(
        budget=budget or default_budget(decoder),
        pages=0,
        page_bytes=tree_bytes(survey.pools),
        prefixes=0,
        snapshot_bytes=snapshot_bytes * shards,
        scopes=0,
        row_bytes=row_bytes,
        longest=form.capacity * max(spare // row_bytes, 1),
        pools=survey.pools,
        rewinds=survey.rewound is not None,
        has_reports=bool(survey.reports),
        mixes_scopes=decoder.drafter.separates_scopes(survey.shared),
        shared=survey.shared,
    )
    if shared_bytes := tree_bytes(survey.shared) * shards:
        scopes = (
            np.clip(memory.budget // 8 // shared_bytes, form.rows, max(form.rows, _MOST_SCOPES))
            if is_open and not memory.mixes_scopes
            else 1
        )
        memory = dataclasses.replace(memory, scopes=int(scopes))
    # A pass's logits, and a copy for the logits processors.
    logits = (
        8
        * form.rows
        * (max(decoder.drafter.slots, PREDICTED * form.predicts) + 1)
        * target.vocab_size
    )
    fixed = rows * row_bytes + logits + memory.scopes * shared_bytes
    least = fixed + shards * (memory.pages_for(needed) + 1) * memory.page_bytes
    if least > (most := budget or max(free_bytes(target), memory.budget)):
        advice = ", or raise memory_bytes or --memory_gb." if budget else " or max_new_tokens."
        raise _too_large(form.rows, needed, least, most, advice)
    memory = dataclasses.replace(memory, budget=max(memory.budget, least))
    left = (memory.budget - least) // shards
    # A lossy model's cache can depend on how a token was read, and an encoder's on its source.
    reuses = target.exact and not target.has_encoder
    share = left // 4 if memory.pools else left
    prefixes = reuses * min(_MOST_PREFIXES if is_open else 8, share // memory.snapshot_bytes)
    pages = (left - prefixes * memory.snapshot_bytes) // max(memory.page_bytes, 1)
    texts = form.rows // shards + (prefixes if is_open else form.rows > 1)
    pages = min(pages + memory.pages_for(needed), texts * memory.pages_for(form.capacity))
    return form, dataclasses.replace(memory, pages=pages, prefixes=prefixes)


def _roomy(target: Model, is_open: bool) -> int:
    """A capacity that spares later compilations. Only the CPU kernels make it cost nothing."""
    if is_open and target.is_paged and platform() == "gpu" and not kernel_backend():
        return 1 << 13  # Its host launches attention's kernels for every block, used or not.
    if is_open:
        return 1 << (17 if target.is_paged else 11)
    return 1 << 13 if target.is_paged and target.skips_dead_tokens else 0


def _surveyed(decoder: Decoder, form: Form, sample: Sequence) -> tuple[_Survey, int, int]:
    """Also the bytes of a row and of its snapshot. Refuses a state that cannot be cut into rows."""
    rows = _ODD_ROWS if form.rows > 1 or mesh_of(decoder) is not None else 1
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), form.pack({0: sample}, 1)
    )
    survey = _survey.eval_shape(decoder, shapes)
    for path, leaf in jax.tree.leaves_with_path(survey.rows):
        if rows > 1 and leaf.shape[:1] != (rows,):
            owner = decoder.drafter if path[0].name == "drafter" else decoder.target
            raise SpecdecError(
                f"Each array that {type(owner).__name__} keeps must have the batch on its first "
                f"axis, but for {rows} rows `{jax.tree_util.keystr(path)[1:]}` has the shape "
                f"{leaf.shape}. Give it that axis, move it to `Drafter.init_shared`, or pass "
                "batch_size=1."
            )
    return survey, tree_bytes(survey.rows) // rows, max(tree_bytes(survey.snapshot) // rows, 1)


@jax.jit
def _survey(decoder: Decoder, given: Inputs) -> _Survey:
    """Under `jit` only so that each shape is traced once."""
    rows, capacity = given.prompts.tokens.shape
    pager = paging.Pager(None, jnp.zeros((rows, capacity // PAGE + 2), jnp.int32))
    prefilled = decoder.prefiller(capacity).allocate(given.prompts, pager=pager)
    shared = decoder.init_shared()
    whole = decoder.begin(given, prefilled, shared, pager)
    pools, state = paging.split(dataclasses.replace(whole, shared=None))
    paging.check_owned(pools, pager, decoder.drafter)
    rewound = decoder.target.rewind_cache(whole.cache, whole.rounds)
    snapshot = state.cache, decoder.drafter.kept(state.drafter)
    return _Survey(pools, state, snapshot, shared, rewound, decoder.report(whole))
