"""Mamba (arXiv 2312.00752) and Jamba (arXiv 2403.19887) behind the `Model` contract."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from specdec import ops
from specdec.contracts import ROOT, Nodes, Scores
from specdec.errors import check_integer
from specdec.models import recurrence
from specdec.models.layers import Head, empty_kv
from specdec.models.mamba_config import MambaConfig
from specdec.models.mamba_layers import MambaBlock
from specdec.models.recurrence import Recurrence, Route
from specdec.models.sharding import fetch, whole
from specdec.models.stack import Stack
from specdec.models.transformer import apply_module
from specdec.pytrees import pytree, static


@pytree
class MambaCache:
    """The caches of the two kinds of layer, by the layer's number."""

    recurrent: dict[int, Recurrence]
    attending: dict[int, ops.KV]
    length: Int[Array, " B"]
    tip: Int[Array, " B"]
    """The tentative slot that was scored last, or `ROOT`."""


@pytree
class Mamba(Stack):
    """A stack of selective state spaces, some of which may attend instead."""

    config: MambaConfig = static()

    def init_cache(self, batch: int, capacity: int, slots: int) -> MambaCache:
        config, zeros = self.config, jnp.zeros(batch, jnp.int32)
        recurrent = {
            i: Recurrence.empty(batch, slots, rates, config.conv_size)
            for i, rates in self._rates.items()
        }
        attending = {
            i: empty_kv(block, config.head_dim, batch, capacity + slots, self.dtype)
            for i, block in enumerate(self.params["layers"])
            if i not in recurrent
        }
        return MambaCache(*self._placed((recurrent, attending)), zeros, zeros + ROOT)

    def extend(
        self, cache: MambaCache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, MambaCache]:
        config = self.config
        for tap in taps:
            check_integer("A tap", tap, 0, config.layers)
        layout = ops.Layout(cache.length, nodes.start, nodes.count, nodes.parents, nodes.positions)
        route = Route.of(nodes, cache.tip, config.conv_size)
        block = MambaBlock(config, None, config.layer_scale(0), self.native, self.dtype)
        outer = self._outer

        states = [whole(ops.embed(outer["embedding"]["weight"], nodes.tokens))]
        recurrent, attending = dict(cache.recurrent), dict(cache.attending)
        for i, stored in enumerate(self.params["layers"]):
            caches: dict[int, Any] = recurrent if i in recurrent else attending
            params, hidden = fetch(stored, states[-1])
            hidden, caches[i] = apply_module(block, params, hidden, caches[i], nodes, layout, route)
            states.append(hidden)
        logits = apply_module(Head(config), outer, states[-1].astype(self.dtype), nodes.count)
        tip = jnp.where(nodes.count > 0, nodes.start + nodes.count - 1, cache.tip)
        scores = Scores(logits, tuple(states[i] for i in taps))
        return scores, MambaCache(recurrent, attending, cache.length, tip)

    def commit(
        self, cache: MambaCache, count: Int[Array, " B"], path: Int[Array, "B D"] | None = None
    ) -> MambaCache:
        if path is not None and not path.shape[1]:
            return cache
        recurrent, attending = cache.recurrent, cache.attending
        if path is not None:
            kvs = ops.keep_path(
                [*attending.values()], cache.length, path, count, native=self.native
            )
            attending = dict(zip(attending, kvs, strict=True))
        if recurrent:
            layers = [*recurrent.values()]
            if path is None:
                path = 0 * count[:, None] + jnp.arange(layers[0].steps.shape[1])
            kept = recurrence.keep_path(layers, [*self._rates.values()], cache.tip, path, count)
            recurrent = dict(zip(recurrent, kept, strict=True))
        tip = jnp.where(count > 0, ROOT, cache.tip)
        return MambaCache(recurrent, attending, cache.length + count, tip)

    @property
    def _rates(self) -> dict[int, Array]:
        layers = enumerate(self.params["layers"])
        return {i: layer["rates"]["weight"] for i, layer in layers if "rates" in layer}
