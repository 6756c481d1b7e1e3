"""Models of real shapes whose random weights are made on the device, and a drafter for them."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specdec
from specdec import Context, Drafter, Proposal, Review, ops
from specdec.checkpoints.heads import read_head
from specdec.models import Transformer, TransformerConfig, random_transformer
from specdec.models.delta_rule import DeltaRule, hybrid
from specdec.models.precision import Precision
from specdec.models.shapes import SHAPES as PUBLISHED_SHAPES
from specdec.models.shapes import mixture
from specdec.ops.weights import Affine

SHAPES = PUBLISHED_SHAPES | {"tiny": TransformerConfig(256, 128, 1, 2, 1, 64, 128)}
BLOCK = 7
_TABLE_SPREAD = 4.0
_TABLES = ("embedding", "head")


def echo_model(config: TransformerConfig, seed: int = 0, **settings: Any) -> Transformer:
    """A model that does all the work of a real one, but always repeats its last token.

    Its embedding outweighs what the layers add, and its output matrix is that embedding again.
    So its answer is known in advance, however the device rounds.
    """
    model = random_transformer(config, native=False, abstract=True, **settings)
    return dataclasses.replace(model, params=_filled(model.params, seed))


def shallow(report: Any, **settings: Any) -> Transformer:
    """The target with a quarter of its layers, which compiles sooner."""
    config = SHAPES[report.facts["target"]]
    config = dataclasses.replace(config, layers=-(-config.layers // 4), max_context=32_768)
    return echo_model(config, mesh=report.facts["mesh"], **settings)


def with_experts(config: TransformerConfig) -> TransformerConfig:
    return mixture(config, 128, 16, 2)


def with_recurrence(config: TransformerConfig) -> TransformerConfig:
    rule = DeltaRule(conv_size=4, key_heads=2, value_heads=2, key_size=128, value_size=128)
    return hybrid(dataclasses.replace(config, layers=2), rule, attends=[False, True])


def block_head(target: Transformer) -> Any:
    """A DSpark head as the published ones are: five layers in the target's shape."""
    config = target.config
    entries = {
        "architectures": ["Qwen3DSparkModel"],
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "num_hidden_layers": min(5, config.layers),
        "target_layer_ids": np.linspace(0, max(config.layers - 2, 0), 5, dtype=int).tolist(),
        "block_size": BLOCK,
        "mask_token_id": 0,
    }
    blueprint = read_head(entries, config.layers)
    precision = Precision(False, target.loaded_dtype or "float32", None)
    shapes = jax.tree.map(lambda p: precision.abstract(p, "float32"), blueprint.head.declare())
    return blueprint.build(_filled(shapes, 2), precision, target.info)


def _filled(shapes: Any, seed: int) -> Any:
    numbers = itertools.count(1)

    def fill(path: tuple[Any, ...], weight: Any) -> Any:
        if len(weight.shape) == 1:
            scale = 1 / _TABLE_SPREAD / weight.shape[0] ** 0.5 if path[0].key == "final_norm" else 1
            return jax.device_put(np.full(weight.shape, scale, weight.dtype), weight.sharding)
        is_table = path[0].key in _TABLES
        seeds = np.array([seed, 0 if is_table else next(numbers)], np.uint32)
        spread = _TABLE_SPREAD if is_table else weight.shape[-2] ** -0.5
        drawn = jax.tree.map(lambda leaf: draw(weight, leaf, seeds, spread), weight)
        if isinstance(drawn, Affine):  # Its levels are unsigned.
            return dataclasses.replace(drawn, offsets=-7.5 * drawn.scales)
        return drawn

    def draw(weight: Any, leaf: Any, seeds: np.ndarray, spread: float) -> jax.Array:
        if not isinstance(weight, ops.Quantized):
            bounds = -(3**0.5) * spread, 3**0.5 * spread
        elif jnp.issubdtype(leaf.dtype, jnp.integer):
            bounds = jnp.iinfo(leaf.dtype).min, jnp.iinfo(leaf.dtype).max
        else:  # The scales, for levels that fill their whole range.
            bounds = (spread * 12**0.5 / 2 ** ops.FORMATS[weight.format].bits,) * 2
        return _uniform(leaf.shape, leaf.dtype, leaf.sharding)(seeds, *map(float, bounds))

    return jax.tree.map_with_path(fill, shapes, is_leaf=lambda node: hasattr(node, "shape"))


@functools.cache
def _uniform(shape: tuple[int, ...], dtype: Any, sharding: Any) -> Any:
    def draw(seeds: Any, low: float, high: float) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seeds[0]), seeds[1])
        return (low + (high - low) * jax.random.uniform(key, shape)).astype(dtype)

    return jax.jit(
        draw, out_shardings=sharding if isinstance(sharding, jax.NamedSharding) else None
    )


@specdec.pytree
class SetAcceptance(Drafter):
    """Runs a chain drafter, and then makes each draft token right with probability `rate`.

    The target must be an `echo_model`. Drafting and verification cost what they really do.
    """

    inner: Drafter
    rate: float

    slots = property(lambda self: self.inner.slots)
    taps = property(lambda self: self.inner.taps)
    branches = False

    def init(self, context: Context) -> Any:
        return self.inner.init(context)

    def read_prompt(self, state: Any, context: Context, stop: jax.Array) -> Any:
        return self.inner.read_prompt(state, context, stop)

    def propose(self, state: Any, context: Context) -> tuple[Proposal, Any]:
        proposal, state = self.inner.propose(state, context)
        right, drafted = context.history.last(1), proposal.tokens
        # The wrong tokens are the drafter's own, so that XLA can drop none of its work.
        wrong = jnp.where(drafted == right, (right + 1) % context.target.vocab_size, drafted)
        gumbel = context.noise.gumbel(context.history.length, self.slots)
        tokens = jnp.where(jnp.exp(-jnp.exp(-gumbel)) < self.rate, right, wrong)
        return dataclasses.replace(proposal, tokens=tokens), state

    def observe(self, state: Any, context: Context, review: Review) -> Any:
        return self.inner.observe(state, context, review)
