"""Prefill: reading given text into a KV cache, chunk by chunk."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specdec.contracts import Cache, History, Model, Nodes, Source, Taps
from specdec.contracts.model import for_texts
from specdec.decoding.paging import Pager
from specdec.errors import SpecdecError
from specdec.models.devices import device_facts
from specdec.pytrees import pytree, static


def chunk_size(capacity: int) -> int:
    """Tokens in one pass. A bound keeps memory linear in the prompt's length."""
    return min(device_facts().chunk, capacity)


def tentative_slots(capacity: int, proposal_slots: int) -> int:
    """The slots of a target's cache hold either a chunk of the prompt, or a root and a proposal."""
    return max(chunk_size(capacity), proposal_slots + 1)


def conditioned(model: Model, cache: Cache, source: Source | None) -> Cache:
    """Runs the model's encoder, if it has one."""
    if not model.has_encoder:
        return cache
    if source is None:
        raise SpecdecError(
            "This model has an encoder, but no source for it to read. Call generate, or pass "
            "source= to decode."
        )
    return model.condition(cache, source)


def prefill(
    model: Model,
    cache: Cache,
    history: History,
    start: Int[Array, " B"],
    stop: Int[Array, " B"],
    taps: Taps | None = None,
    chunk: int | None = None,
) -> tuple[Cache, Taps | None]:
    """Commits `history[start:stop]` to a cache that holds the tokens before `start`.

    Their hidden states are added to `taps`. The logits go unused, so XLA drops the head.
    """

    def read(carry: tuple[Array, Cache, Taps | None]) -> tuple[Array, Cache, Taps | None]:
        done, cache, taps = carry
        nodes = _chunk(model, history, done, stop, chunk)
        scores, cache = model.extend(cache, nodes, taps.layers if taps else ())
        taps = taps and taps.written(done, nodes.count, scores.taps)
        return done + nodes.count, model.commit(cache, nodes.count), taps

    return lax.while_loop(lambda carry: (carry[0] < stop).any(), read, (start, cache, taps))[1:]


@pytree
class Prefilled:
    """The target's cache and tapped hidden states, for the first `done` tokens of each prompt."""

    cache: Cache
    taps: Taps | None
    done: Int[Array, " B"]


@pytree
class Prefiller:
    """The target's prefill, in parts. Drafters that agree in these fields share its programs."""

    target: Model
    slots: int = static()
    """The tentative slots of the cache."""
    taps: tuple[int, ...] = static()

    def allocate(
        self, prompts: History, written: Array | int = 0, pager: Pager | None = None
    ) -> Prefilled:
        sizes = *prompts.tokens.shape, self.slots
        cache = pager.cache(self.target, *sizes) if pager else self.target.init_cache(*sizes)
        cache = for_texts(self.target, cache, prompts.length, written)
        cache = conditioned(self.target, cache, prompts.source)
        taps = empty_taps(self.target, cache, prompts, self.taps)
        return Prefilled(
            cache, pager.paged(taps, self.slots) if pager else taps, 0 * prompts.length
        )

    def read(
        self, before: Prefilled, prompts: History, budgets: Int[Array, " B"], stop: int | Array
    ) -> Prefilled:
        """Goes on up to position `stop`, in the rows that have room for an answer."""
        context = min(self.target.max_context, prompts.tokens.shape[1])
        runs = (budgets > 0) & (prompts.length > 0) & (prompts.length < context)
        # Prefill leaves out the prompt's last token, which is the first round's root.
        done = jnp.maximum(runs * jnp.minimum(prompts.length - 1, stop), before.done)
        cache, taps = prefill(self.target, before.cache, prompts, before.done, done, before.taps)
        return Prefilled(cache, taps, done)


def _chunk(
    model: Model, history: History, start: Array, stop: Array, size: int | None = None
) -> Nodes:
    size = size or chunk_size(history.tokens.shape[1])
    tokens = jnp.clip(history.window(start, size), 0, model.vocab_size - 1)
    nodes = Nodes.chain(tokens, start, jnp.clip(stop - start, 0, size))
    return dataclasses.replace(nodes, is_prompt=True)


def empty_taps(
    model: Model, cache: Cache, history: History, layers: tuple[int, ...]
) -> Taps | None:
    """Room for the states after these layers at every position, or None without layers."""

    def tapped() -> tuple[Array, ...]:
        zeros = jnp.zeros_like(history.length)
        return model.extend(cache, _chunk(model, history, zeros, zeros), layers)[0].taps

    if not layers:
        return None
    (batch, capacity), shapes = history.tokens.shape, jax.eval_shape(tapped)
    return Taps(
        tuple(jnp.zeros((batch, 1, capacity, x.shape[-1]), x.dtype) for x in shapes), layers
    )
