"""The pure function under `generate`: arrays in, arrays out."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from specdec.contracts import Drafter, History, Model, Processors, Sampling, Source, Verifier
from specdec.decoding import compiling
from specdec.decoding.loop import Decoder, by_row
from specdec.decoding.parallel import run_anywhere, shard_index
from specdec.decoding.rounds import Plain
from specdec.decoding.state import Decoded, Inputs
from specdec.decoding.verifiers.match import Match
from specdec.errors import SpecdecError, check_integer
from specdec.processors import batching, masks
from specdec.processors.matching import Matcher

EOS_SLOTS = 8

_traced_anchors: set[masks.Anchor | None] = set()
"""A caller's compiled function may ask about these constraints at any later time."""


def make_decoder(
    target: Model, drafter: Drafter | None = None, verifier: Verifier | None = None
) -> Decoder:
    """Fills in the defaults, and checks that the parts fit together."""
    drafter = Plain() if drafter is None else drafter
    verifier = Match() if verifier is None else verifier
    check_plugin("target", target, Model, "specdec.load(name)")
    check_plugin("drafter", drafter, Drafter, "specdec.drafters.DraftModel(model)")
    check_plugin("verifier", verifier, Verifier, "specdec.verifiers.Rejection()")
    drafter.check(target)
    verifier.check(drafter)
    if type(verifier).exact is Verifier.exact:
        warnings.warn(
            f"{type(verifier).__name__} does not declare `exact`, so its output counts as lossy. "
            "Set `exact = True` in the class if specdec.testing.check_verifier passes, else False.",
            stacklevel=2,
        )
    return Decoder(target, drafter, verifier)


def checked_sampling(sampling: Sampling | None) -> Sampling:
    sampling = Sampling() if sampling is None else sampling
    check_plugin("sampling", sampling, Sampling, "specdec.Sampling(temperature=0.7)")
    return sampling


def padded_eos_ids(target: Model, eos_ids: Sequence[int]) -> np.ndarray:
    """Checks the ids and pads them, so that other ids reuse the compilation."""
    eos_ids = eos_ids.tolist() if isinstance(eos_ids, np.ndarray) else eos_ids
    if isinstance(eos_ids, str | bytes) or not isinstance(eos_ids, Sequence | set | frozenset):
        raise SpecdecError(f"eos_ids must be a list of token ids, not {eos_ids!r:.60}.")
    for token in eos_ids:
        check_integer("An id in eos_ids", token, 0, target.vocab_size - 1)
    padding = [-1] * (EOS_SLOTS - len(eos_ids))
    return np.array([*eos_ids, *padding], np.int32)


def check_plugin(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise SpecdecError(f"{name} must be a {kind.__name__}, such as {example}, not {found}.")
    if jax.tree_util.all_leaves([value]):
        raise SpecdecError(
            f"{type(value).__name__} is no pytree. Decorate it with @specdec.pytree."
        )


def staged(prepared: list[batching.Prepared]) -> tuple[Processors, list[masks.Anchor | None]]:
    """The rows' processors for whole answers, and the anchors to hold while those run."""
    stages = batching.Layout.of(prepared).rows(prepared)
    constraints = enumerate(map(batching.constraint_of, prepared))
    anchors = [masks.anchor(Matcher(x), (), row) if x else None for row, x in constraints]
    if any(anchors):
        stages = Processors((*stages.stages, masks.stage(anchors, 0)))
    return stages, anchors


def _integers(name: str, values: Any) -> Any:
    """`values` as an array. Lists may hold traced values."""
    array = values
    if not isinstance(values, jax.Array):
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves([values]))
        try:
            array = jnp.asarray(values) if is_traced else np.asarray(values)
        except (TypeError, ValueError):
            raise SpecdecError(f"{name} must have rows of one length. Pad them.") from None
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise SpecdecError(f"{name} must be integers, not {values!r:.60}.")
    return array


def _checked_source(source: Source, target: Model, batch: int) -> Source:
    check_plugin("source", source, Source, "specdec.Source(values, lengths)")
    if not target.has_encoder:
        raise SpecdecError("The target has no encoder. Leave source out.")
    values, length = jnp.asarray(source.values), _integers("The source's length", source.length)
    if values.ndim != 2 or len(values) != batch or np.shape(length) != (batch,):
        raise SpecdecError(
            f"The source needs values of shape [{batch}, length] and {batch} lengths, not the "
            f"shapes {values.shape} and {np.shape(length)}."
        )
    source = Source(values, jnp.clip(jnp.asarray(length, jnp.int32), 0, values.shape[1]))
    if source.is_text and values.shape[1] > target.max_context:
        raise SpecdecError(
            f"The source has {values.shape[1]:,} tokens, and the target reads at most "
            f"{target.max_context:,}. Shorten it."
        )
    return source


def decode(
    target: Model,
    tokens: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    max_new_tokens: ArrayLike,
    seeds: ArrayLike | None = None,
    drafter: Drafter | None = None,
    verifier: Verifier | None = None,
    sampling: Sampling | None = None,
    eos_ids: Sequence[int] = (),
    capacity: int | None = None,
    source: Source | None = None,
    processors: Sequence[Any] | None = None,
) -> Decoded:
    """Continues a batch of token ids. Pure, so it can run inside `jit`, `pmap` or `shard_map`.

    Values cannot be checked under tracing: ids are clipped into the vocabulary, and a row that is
    empty or leaves no room ends at once, as a full context.

    Args:
        target: The model whose output is wanted.
        tokens: `[B, P]` prompts, padded on the right with anything.
        lengths: `[B]` real lengths. By default, `P`.
        max_new_tokens: One budget, or one a row.
        seeds: `[B]` seeds below 2**32, as in `generate`. By default 0, 1, 2 and so on,
            counted on through the shards of a caller's `pmap` or `shard_map`.
        drafter: None decodes without speculation.
        verifier: By default, `verifiers.Match()`.
        sampling: By default, greedy.
        eos_ids: Ids that end a row. There are none by default.
        capacity: Room for prompt and answer. Needed only when `max_new_tokens` is traced.
        source: What the target's encoder reads, if it has one. `tokens` are then the decoder's.
        processors: As in `generate`: one list for all rows, or one for each.
    """
    decoder, sampling = make_decoder(target, drafter, verifier), checked_sampling(sampling)
    ends = padded_eos_ids(target, eos_ids)
    prompts = jnp.asarray(_integers("tokens", tokens))
    if prompts.ndim != 2 or 0 in prompts.shape:
        raise SpecdecError(
            f"tokens must be integers of shape [batch, length], not {prompts.dtype}{prompts.shape}."
        )
    batch, width = prompts.shape

    def per_row(name: str, values: ArrayLike, dtype: type) -> jax.Array:
        values = _integers(name, values)
        if np.shape(values) not in ((), (batch,)):
            raise SpecdecError(f"{name} must have shape ({batch},), not {np.shape(values)}.")
        return jnp.broadcast_to(jnp.asarray(values, dtype), (batch,))

    budgets = per_row("max_new_tokens", max_new_tokens, jnp.int32)
    if capacity is None:
        if isinstance(max_new_tokens, jax.core.Tracer):
            raise SpecdecError("max_new_tokens is traced, so pass capacity= to size the cache.")
        check_integer("max_new_tokens", np.min(max_new_tokens), 0)
        capacity = max(width, min(width + int(np.max(max_new_tokens)), target.max_context))
    check_integer("capacity", capacity, width)
    if source is not None:
        source = _checked_source(source, target, batch)
        capacity = max(capacity, source.values.shape[1] if source.is_text else 0)
    prompts = jnp.clip(prompts.astype(jnp.int32), 0, target.vocab_size - 1)
    history = History(
        jnp.pad(prompts, ((0, 0), (0, capacity - width))),
        jnp.clip(per_row("lengths", width if lengths is None else lengths, jnp.int32), 0, width),
        source,
    )
    if isinstance(seeds, int | list | tuple | np.ndarray) and np.size(_integers("seeds", seeds)):
        for extreme in (np.min(seeds), np.max(seeds)):
            check_integer("A seed of decode", extreme, 0, 2**32 - 1)
    seeds = per_row(
        "seeds",
        np.arange(batch) + batch * shard_index(prompts) if seeds is None else seeds,
        jnp.uint32,
    )
    stages, anchors = staged(batching.prepare_each(target, processors, list(eos_ids), batch))
    inputs = Inputs(
        history, budgets, seeds, by_row(sampling, batch), jnp.tile(ends, (batch, 1)), stages
    )
    compiling.make_room()
    with compiling.announced():
        decoded = run_anywhere(decoder, inputs)
    if isinstance(decoded.tokens, jax.core.Tracer):
        _traced_anchors.update(anchors)
    elif any(anchors):
        jax.block_until_ready(decoded)
    return decoded
