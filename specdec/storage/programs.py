"""Keeps executables under keys that need no tracing.

JAX's own cache is keyed by the lowered program, so with it every launch still traces and lowers,
which takes seconds. Here a small entry, keyed by all that tracing depends on, names the executable.
That is keyed by the lowered program too, so an edit to specdec compiles only what it has changed.
"""

import contextlib
import functools
import inspect
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from specdec import ops
from specdec.ops import host  # noqa: F401 (It registers a handler that kept programs call.)
from specdec.pytrees import is_flat
from specdec.storage import keys, store
from specdec.storage.environment import compiling_environment

_MOST_PRELOADED = 24
_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"

Compiled = jax.stages.Compiled
Executable = tuple[Compiled, Any]
"""A compiled function from leaves to leaves, and the structure of its result."""


class _Launch:
    """The programs of this process. `used` is stored under `key`, for the next such launch."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.ready: dict[Any, Executable | None] = {}
        self.latest: tuple[Any, Executable | None] | None = None
        self.preloaded: dict[str, Future[Compiled | None]] = {}
        self.key: str | None = None
        self.used: list[str] = []
        self.entries: list[str] = []
        """The key and the name of each program that it has obtained."""


_launch = _Launch()


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit` for a top-level program, whose executable is kept if `store.keeps("programs")`.

    Tracing it must have no effect but the program, since a later launch skips that. Static and
    donated arguments are given by number.
    """
    return functools.partial(jit, **options) if function is None else _Program(function, options)


def preload(command: Sequence[str]) -> None:
    """Starts to load, in a thread, the programs that this command used the last time."""
    if not store.keeps("programs"):
        return
    with contextlib.suppress(keys.NoKeyError):
        _launch.key = keys.key_for("launch", list(command))
        pool = ThreadPoolExecutor(1)
        for name in store.read("programs", _launch.key) or ():
            _launch.preloaded[name] = pool.submit(_load, name)
        pool.shutdown(wait=False)


def warm_up(usual: Callable[[], None], rare: Callable[[], None]) -> None:
    """Calls both, for their programs. Those of `rare` stay on the disk if they are there."""

    def obtained(work: Callable[[], None]) -> list[str]:
        start = len(_launch.entries)
        work()
        return sorted(_launch.entries[start:])

    entries = obtained(usual)
    key = keys.digest("after", *entries)
    kept = store.read("programs", key) if entries else None
    if kept and all(store.has("programs", each) for each in kept):
        return
    if (later := obtained(rare)) and entries:
        store.write("programs", key, later)


def count() -> int:
    """How many are in memory. Those that came from the disk have caused no compilation event."""
    return len(_launch.ready)


def clear() -> None:
    """Drops the programs that are in memory, like `jax.clear_caches`."""
    _launch.ready.clear()
    _launch.latest = None
    _launch.preloaded.clear()


class _Program:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._jitted = function, jax.jit(function, **options)
        self._signature = inspect.signature(function)
        self._options = dict(options)
        self._static, self._donated = (
            set(np.atleast_1d(self._options.pop(name, ())).tolist())
            for name in ("static_argnums", "donate_argnums")
        )
        functools.update_wrapper(self, function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if store.keeps("programs"):
            bound = self._signature.bind(*args, **kwargs)
            static = tuple((i, x) for i, x in enumerate(bound.args) if i in self._static)
            traced = [None if i in self._static else x for i, x in enumerate(bound.args)]
            parts, outline = jax.tree.flatten(traced, is_leaf=is_flat)
            if not bound.kwargs and (found := self._find(static, parts, outline)):
                leaves = (x.leaves if is_flat(x) else (x,) for x in parts)
                return found[1].unflatten(found[0](*itertools.chain.from_iterable(leaves)))
        return self._jitted(*args, **kwargs)

    def _find(self, static: tuple, parts: list[Any], outline: Any) -> Executable | None:
        if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, parts))):
            return None
        types = (
            x.structure if is_flat(x) else getattr(x, "aval", None) or jax.typeof(x) for x in parts
        )
        call = self, static, outline, tuple(types)
        # In a run of rounds most types are the very same objects, and hashing them takes longer.
        if (latest := _launch.latest) and latest[0] == call:
            return latest[1]
        if call not in _launch.ready:
            leaves, tree = jax.tree.flatten(outline.unflatten(parts))
            with _launch.lock:
                _launch.ready[call] = self._obtain(static, tree, leaves)
        found = _launch.ready.get(call)
        _launch.latest = call, found
        return found

    def _obtain(self, static: tuple, tree: Any, leaves: list[Any]) -> Executable | None:
        if not keys.is_one_cpu_device():
            return None
        try:
            described = keys.describe((self._function, static)), keys.describe_tree(tree)
            key = keys.key_for(described, [keys.describe_array(leaf) for leaf in leaves])
        except keys.NoKeyError:
            return None
        name, structure = store.read("programs", key) or (None, None)
        if name is None or (compiled := _fetch(name)) is None:
            lowered, structure = self._lower(static, tree, leaves)
            name = _name_of(lowered, self._options)
            compiled = _fetch(name) or _compile(name, lowered)
            with contextlib.suppress(keys.NoKeyError):
                keys.code_digest()  # Tracing may have imported a module that was edited meanwhile.
                keys.describe_tree(structure, whole=True)
                store.write("programs", key, (name, structure))
        if _launch.key and len(_launch.used) < _MOST_PRELOADED and name not in _launch.used:
            _launch.used.append(name)
            store.write("programs", _launch.key, _launch.used)
        _launch.entries += key, name
        return compiled, structure

    def _lower(self, static: tuple, tree: Any, leaves: list[Any]) -> tuple[jax.stages.Lowered, Any]:
        """The program takes and gives leaves, so that a call flattens its arguments only once."""
        structures = []

        def flat(*tracers: Any) -> list[Any]:
            args = dict(enumerate(tree.unflatten(tracers))) | dict(static)
            results, structure = jax.tree.flatten(self._function(*args.values()))
            structures.append(structure)
            return results

        flat.__name__ = f"kept_{self._function.__name__}"
        ends = [0, *itertools.accumulate(child.num_leaves for child in tree.children())]
        spans = [range(*span) for span in itertools.pairwise(ends)]
        donated = [leaf for i, span in enumerate(spans) if i in self._donated for leaf in span]
        # With unused leaves dropped, the program's text would not show which ones it reads.
        options: dict[str, Any] = self._options | {"donate_argnums": donated, "keep_unused": True}
        return jax.jit(flat, **options).lower(*leaves), structures[0]


def _name_of(lowered: jax.stages.Lowered, options: dict[str, Any]) -> str:
    # The text does not show which types are weak.
    types = repr((lowered.in_avals, [keys.describe_array(x) for x in lowered.out_info]))
    return keys.digest(compiling_environment(), lowered.as_text(), types, repr(options))


def _fetch(name: str) -> Compiled | None:
    preloaded = _launch.preloaded.pop(name, None)
    # One that the thread has not reached may be behind others that this launch does not need.
    return preloaded.result() if preloaded and not preloaded.cancel() else _load(name)


def _load(name: str) -> Compiled | None:
    if (serialized := store.read("programs", name)) is not None:
        ops.native_available()  # Registers the kernels that the executable calls.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return deserialize_and_load(*serialized)
    return None


def _compile(name: str, lowered: jax.stages.Lowered) -> Compiled:
    # It must never come from JAX's cache: serialized again, it would lack its machine code.
    threshold = jax.config.values[_THRESHOLD]
    jax.config.update(_THRESHOLD, math.inf)
    try:
        compiled = lowered.compile()
    finally:
        jax.config.update(_THRESHOLD, threshold)
    with contextlib.suppress(ValueError, NotImplementedError):  # JAX cannot serialize them all.
        store.write("programs", name, serialize(compiled))
    return compiled
