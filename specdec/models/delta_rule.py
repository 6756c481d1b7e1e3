"""The gated delta rule as a mixer (Yang et al., arXiv 2412.06464), as Qwen3.5 has it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specdec import ops
from specdec.errors import SpecdecError, check_integer
from specdec.models.axes import Axis
from specdec.models.config import TransformerConfig
from specdec.models.gated_attention import GatedAttention
from specdec.models.layers import Arrays, Hidden, Layer, Weights
from specdec.models.parameters import Parameter, ResidualStream, module
from specdec.models.recurrence import Path, Recurrence, Recurrent, Tree
from specdec.ops import delta_rule
from specdec.ops.delta_rule import Steps, Tokens
from specdec.ops.rows import pick


@dataclasses.dataclass(frozen=True)
class KeyHeads(Axis):
    parts: tuple[int, ...] = ()
    """The sizes of one head's runs of rows in `mix_in`."""


@dataclasses.dataclass(frozen=True)
class DeltaRule(Recurrent):
    """Linear attention whose state, a matrix for each value head, decays and is corrected.

    The rows of `mix_in` go by key head, so that a mesh can split the layer: the query, the key, and
    for its value heads the values, output gates, strengths and step sizes. The channels of
    `mix_conv` are the first three of those.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_integer(field.name, getattr(self, field.name), 1 + (field.name == "conv_size"))
        if self.value_heads % self.key_heads:
            raise SpecdecError(
                f"{self.value_heads} value heads of linear attention cannot share "
                f"{self.key_heads} key heads evenly. The first must be a multiple of the second."
            )

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """What the convolution mixes for one key head."""
        return 2 * self.key_size + self.group * self.value_size

    def declare(self, stream: ResidualStream) -> Arrays:
        parts = (self.key_size,) * 2 + (self.group * self.value_size,) * 2 + (self.group,) * 2
        heads = KeyHeads("heads", self.key_heads, pads=True, parts=parts)
        kernel = Parameter("plain", (self.conv_size, self.key_heads * self.channels), (None, heads))
        per_head = module(Parameter("plain", (self.value_heads,), (heads,)))
        return {
            "mixer_norm": stream.norm(),
            "mix_in": stream.reader(self.key_heads * sum(parts), heads),
            "mix_conv": module(kernel),
            "decay_rates": per_head,  # Their logarithms.
            "step_bias": per_head,
            "head_scale": module(Parameter("plain", (self.value_size,))),
            **stream.writer("mix_out", self.value_heads * self.value_size, heads),
        }

    def init_cache(self, arrays: Arrays, batch: int, capacity: int, slots: int, dtype: str) -> Any:
        heads, group = arrays["step_bias"]["weight"].shape[0] // self.group, self.group
        state = heads, group, self.key_size, self.value_size
        steps = (heads, group), (heads, self.key_size), (heads, group, self.value_size)
        return self.empty(batch, slots, state, (heads, self.channels), steps)

    def plan(self, layout: ops.Layout | ops.Mask, tip: Any) -> Any:
        tree = Tree.of(layout, self.conv_size)
        return tree, pick(ops.lineage_of(tree.parents), tree.slots) & tree.live[..., None]

    def __call__(
        self, weights: Weights, hidden: Hidden, cache: Any, plan: Any
    ) -> tuple[Hidden, Any]:
        (batch, width, _), is_training = hidden.shape, cache is None
        cache = cache or self.init_cache(weights.arrays, batch, 0, width, weights.dtype)
        x = weights.dense("mix_in", hidden, norm=weights.norm("mixer_norm"), out_dtype=jnp.float32)
        x = x.reshape(batch, width, cache.committed.shape[1], -1)
        mixed, cache = (self._native if weights.native else self._xla)(weights, x, cache, *plan)
        return weights.add("mix_out", mixed, hidden), None if is_training else cache

    def commit(
        self, caches: Sequence[Recurrence], arrays: Sequence[Arrays], path: Path, native: bool
    ) -> list[Recurrence]:
        states, steps = [c.committed for c in caches], [Steps(*c.inputs) for c in caches]
        if not native:
            states = delta_rule.commit(states, steps, path.slots, path.count)
            return list(map(path.move_on, caches, states))
        layers = list(zip(states, (c.window for c in caches), steps, strict=True))
        kept = delta_rule.native_commit(layers, path.slots, path.count)
        return [Recurrence(*new, old.inputs) for new, old in zip(kept, caches, strict=True)]

    def _native(
        self, weights: Weights, x: Array, cache: Recurrence, tree: Tree, paths: Array
    ) -> tuple[Array, Recurrence]:
        mixed, window, steps = delta_rule.native_layer(
            x,
            cache.committed,
            cache.window,
            Steps(*cache.inputs),
            (tree.start, tree.count, tree.parents),
            conv=weights.arrays["mix_conv"]["weight"],
            log_rates=weights.arrays["decay_rates"]["weight"],
            step_bias=weights.arrays["step_bias"]["weight"],
            norm=_head_norm(weights),
        )
        return mixed, Recurrence(cache.committed, window, tuple(steps))

    def _xla(
        self, weights: Weights, x: Array, cache: Recurrence, tree: Tree, paths: Array
    ) -> tuple[Array, Recurrence]:
        def by_head(name: str, *rows: int) -> Array:
            return weights.arrays[name]["weight"].reshape(*rows, x.shape[2], -1)

        group, by_value_head = self.group, (*x.shape[:3], self.group, self.value_size)
        ends = [self.channels, x.shape[3] - 2 * group, x.shape[3] - group]
        mixed, gates, strengths, sizes = jnp.split(x, ends, -1)
        mixed, cache = tree.convolve(cache, mixed, by_head("mix_conv", self.conv_size))
        cuts = [self.key_size, 2 * self.key_size]
        queries, keys, values = jnp.split(jax.nn.silu(mixed), cuts, -1)
        tokens = Tokens(
            _unit_length(queries) * self.key_size**-0.5,
            _unit_length(keys),
            values.reshape(by_value_head),
            jax.nn.sigmoid(strengths),
        )
        log_decays = -jnp.exp(by_head("decay_rates")) * jax.nn.softplus(
            sizes + by_head("step_bias")
        )

        old = Steps(*cache.inputs)
        steps = old._replace(
            log_decays=tree.store(old.log_decays, log_decays),
            keys=tree.store(old.keys, tokens.keys),
        )
        outputs, updates = delta_rule.scan(cache.committed, steps, tokens, paths, tree.start)
        steps = steps._replace(updates=tree.store(old.updates, updates))
        outputs = ops.normalize(outputs, _head_norm(weights))
        outputs *= jax.nn.silu(gates.reshape(by_value_head))
        return lax.collapse(outputs, 2), dataclasses.replace(cache, inputs=tuple(steps))


def hybrid(
    config: TransformerConfig, mixer: DeltaRule, attends: Sequence[bool]
) -> TransformerConfig:
    """`config` with gates on the attention of the layers that attend, and `mixer` in the others."""
    plain = config.layer(0)
    gated = GatedAttention(**vars(plain.mixer))
    stack = (Layer(gated if is_full else mixer, plain.feed_forward) for is_full in attends)
    return dataclasses.replace(config, stack=tuple(stack))


def _head_norm(weights: Weights) -> ops.Norm:
    return ops.Norm(weights.arrays["head_scale"]["weight"], eps=weights.norm_eps)


def _unit_length(x: Array) -> Array:
    return x * lax.rsqrt(ops.ordered_sum(x * x)[..., None] + 1e-6)
