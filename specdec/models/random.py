"""Transformers with random weights, for tests and for benchmarks that download nothing."""

from typing import Any

import jax
import numpy as np

from specdec.contracts import ModelInfo
from specdec.errors import check_integer, check_number
from specdec.models.config import Parameter, TransformerConfig, declare_parameters
from specdec.models.precision import Precision
from specdec.models.transformer import Transformer


def random_transformer(
    config: TransformerConfig,
    seed: int = 0,
    *,
    sharpness: float = 3.0,
    dtype: Any = None,
    quantize: str | None = None,
    native: bool | None = None,
) -> Transformer:
    """A model whose logits have a standard deviation of about `sharpness`.

    A seed gives the same weights in every form, up to rounding. The last three settings are
    those of `specdec.load`.
    """
    check_integer("seed", seed, 0, 2**63 - 1)
    check_number("sharpness", sharpness, 0)
    precision = Precision.choose(dtype, quantize, native)
    rng = np.random.default_rng(seed)

    def draw(path: tuple[Any, ...], parameter: Parameter) -> Any:
        module, role = path[-2].key, path[-1].key
        # Uniform numbers are several times quicker to draw than normal ones.
        values = rng.random(parameter.shape, np.float32)
        values -= 0.5
        if len(parameter.shape) == 2:
            values *= (12 / parameter.shape[1]) ** 0.5
        else:
            values = 0.4 * values + (role == "weight")
        if module == "final_norm":
            values *= sharpness
        return precision.store(parameter, values)

    params = jax.tree.map_with_path(draw, declare_parameters(config))
    info = ModelInfo(name=f"random-{seed}")
    return Transformer(params, config, precision.native, precision.activations, info)
