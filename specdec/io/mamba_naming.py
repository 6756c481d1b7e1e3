"""Maps the tensors of Mamba and Jamba checkpoints onto the parameters of `Mamba`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from specdec.contracts import ModelInfo
from specdec.io.blueprint import Recipe
from specdec.io.naming import Naming, TransformerBlueprint, interleave
from specdec.models.config import Parameter
from specdec.models.mamba import Mamba
from specdec.models.mamba_config import MambaConfig, declare_mamba_parameters
from specdec.models.precision import Precision

_STATE_SPACE = {
    "expand": "in_proj",
    "conv": "conv1d",
    "select": "x_proj",
    "step": "dt_proj",
    "rates": "A_log",
    "skip": "D",
    "contract": "out_proj",
    "step_norm": "dt_layernorm",
    "write_norm": "b_layernorm",
    "read_norm": "c_layernorm",
}

MAMBA = Naming(
    prefix="backbone.",
    modules={
        **{ours: f"layers.{{}}.mixer.{theirs}" for ours, theirs in _STATE_SPACE.items()},
        "embedding": "embeddings",
        "mixer_norm": "layers.{}.norm",
        "final_norm": "norm_f",
        "head": "lm_head",
    },
)
JAMBA = Naming(
    prefix="model.",
    modules={
        **{ours: f"layers.{{}}.mamba.{theirs}" for ours, theirs in _STATE_SPACE.items()},
        "embedding": "embed_tokens",
        "mixer_norm": "layers.{}.input_layernorm",
        "qkv": "layers.{}.self_attn.q_proj layers.{}.self_attn.k_proj layers.{}.self_attn.v_proj",
        "out": "layers.{}.self_attn.o_proj",
        "mlp_norm": "layers.{}.pre_ff_layernorm",
        "router": "layers.{}.feed_forward.router",
        "up": "layers.{}.feed_forward{}.gate_proj layers.{}.feed_forward{}.up_proj",
        "down": "layers.{}.feed_forward{}.down_proj",
        "final_norm": "final_layernorm",
        "head": "lm_head",
    },
)


@dataclasses.dataclass(frozen=True)
class MambaBlueprint(TransformerBlueprint):
    config: MambaConfig

    def recipes(self) -> Any:
        return jax.tree.map_with_path(self._recipe, declare_mamba_parameters(self.config))

    def build(self, params: Any, precision: Precision, info: ModelInfo) -> Mamba:  # type: ignore[override]
        return Mamba(params, self.config, precision.native, precision.activations, info)

    def _names(self, path: tuple[Any, ...]) -> list[str]:
        layer = path[1].idx if path[0].key == "layers" else None
        expert = f".experts.{path[3].idx}" if len(path) > 4 else ""
        module, role = path[-2].key, path[-1].key
        suffix = "" if module in ("rates", "skip") else f".{role}"
        return [name.format(layer, expert) + suffix for name in self.naming.modules[module].split()]

    def _recipe(self, path: tuple[Any, ...], parameter: Parameter) -> Recipe:
        module, channels = path[-2].key, self.config.inner_width

        def converted(shape: tuple[int, ...], combine: Callable[..., np.ndarray]) -> Recipe:
            return Recipe(parameter, dict.fromkeys(self._names(path), shape), combine)

        if module == "rates":
            return converted(parameter.shape[::-1], lambda logs: -np.exp(np.float32(logs).T))
        if module == "conv" and len(parameter.shape) == 2:
            return converted((channels, 1, parameter.shape[0]), lambda kernel: kernel[:, 0].T)
        recipe = super()._recipe(path, parameter)
        if module == "expand":
            return dataclasses.replace(
                recipe, combine=lambda both: interleave(np.split(both, 2), channels)
            )
        return recipe
