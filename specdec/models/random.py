"""Transformers with random weights, for tests and for benchmarks that download nothing."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from specdec.contracts import ModelInfo
from specdec.errors import check_integer, check_number
from specdec.models.config import TransformerConfig, declare_parameters
from specdec.models.parameters import Parameter
from specdec.models.placement import Placement, take
from specdec.models.transformer import Transformer


def random_transformer(
    config: TransformerConfig,
    seed: int = 0,
    *,
    sharpness: float = 3.0,
    dtype: Any = None,
    quantize: str | None = None,
    native: bool | None = None,
    mesh: Mesh | str | None = None,
    replicate: bool = False,
    on_host: bool = False,
    abstract: bool = False,
) -> Transformer:
    """A model whose logits have a standard deviation of about `sharpness`.

    A seed gives the same weights in every form, up to rounding. The settings from `dtype` to
    `replicate` are those of `specdec.load`. `on_host` keeps the layers in host memory, as `offload`
    does on an accelerator. An `abstract` model has only shapes, which is enough to compile for.
    """
    check_integer("seed", seed, 0, 2**63 - 1)
    check_number("sharpness", sharpness, 0)
    placement = Placement.choose(dtype, quantize, native, mesh, replicate, on_host)
    precision, rng = placement.precision, np.random.default_rng(seed)

    def draw(path: tuple[Any, ...], parameter: Parameter) -> Any:
        if abstract:
            return placement.abstract(parameter, "float32")
        module, role = path[-2].key, path[-1].key
        # Uniform numbers are several times quicker to draw than normal ones.
        values = rng.random(parameter.shape, np.float32)
        values -= 0.5
        if len(parameter.shape) > 1:
            values *= (12 / parameter.shape[-1]) ** 0.5
        else:
            values = 0.4 * values + (role == "weight")
        if module == "final_norm":
            values *= sharpness
        if placement.is_default:
            return precision.store(parameter, values)
        return placement.store(parameter, "float32", functools.partial(take, values))

    params = jax.tree.map_with_path(draw, declare_parameters(config))
    info = ModelInfo(name=f"random-{seed}")
    form = precision.native, precision.activations, info, placement.shards > 1
    return Transformer(
        params, config, *form, None if precision.native else precision.cache_type(None)
    )
