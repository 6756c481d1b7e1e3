"""Models with fresh weights."""

from typing import Any

import jax
import numpy as np

from specdec.contracts import ModelInfo
from specdec.errors import check_integer, check_type
from specdec.models import Transformer, TransformerConfig
from specdec.models.config import declare_parameters
from specdec.models.parameters import Parameter

_QUIET_MODULES = {"out": 0.25, "down": 0.25, "experts_down": 0.25}
"""What writes to the residual stream starts small, so that each layer is nearly the identity."""


def fresh_parameters(declared: Any, seed: int) -> Any:
    """Arrays for a tree of `Parameter`s, as `load(native=False)` lays them out."""
    check_integer("seed", seed, 0, 2**63 - 1)
    rng = np.random.default_rng(seed)

    def draw(path: tuple[Any, ...], parameter: Parameter) -> jax.Array:
        module, role = path[-2].key, path[-1].key
        if len(parameter.shape) == 1 or role == "bias":
            return jax.device_put(np.full(parameter.shape, role == "weight", np.float32))
        *count, outputs, inputs = parameter.shape
        shape = parameter.shape if parameter.kind == "plain" else (*count, inputs, outputs)
        scale = _QUIET_MODULES.get(module, 1) * inputs**-0.5
        return jax.device_put(rng.standard_normal(shape, np.float32) * scale)

    return jax.tree.map_with_path(draw, declared)


def fresh_model(
    config: TransformerConfig, info: ModelInfo | None = None, seed: int = 0
) -> Transformer:
    """A model to train from scratch, with the tokenizer and the EOS ids of `info`."""
    check_type("config", config, TransformerConfig, "a TransformerConfig")
    check_type("info", info, ModelInfo | None, "the info of a model")
    info = info or ModelInfo()
    params = fresh_parameters(declare_parameters(config), seed)
    return Transformer(params, config, info=ModelInfo("fresh", info.tokenizer, info.eos_ids))
