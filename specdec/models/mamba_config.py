"""The settings of Mamba and of its hybrid Jamba (arXiv 2403.19887)."""

import dataclasses
from typing import Any

from specdec.errors import check_integer
from specdec.models.config import TransformerConfig
from specdec.models.feed_forward import Experts
from specdec.models.layers import Layer
from specdec.models.rotary import Rope
from specdec.models.state_space import StateSpace


@dataclasses.dataclass(frozen=True)
class MambaConfig(TransformerConfig):
    """State-space layers. The inherited settings describe the parts that a transformer has too.

    The recurrence alone tells positions apart, so attention has no rotary embedding or window.
    """

    residual_dtype = "float32"
    has_position_table = False

    rope: Rope | None = None
    inner_width: int = 128
    state_size: int = 16
    conv_size: int = 4
    step_rank: int = 4
    conv_bias: bool = True
    mixer_bias: bool = False
    selection_norms: bool = False
    """Normalises the step, and what the state is written and read with."""

    attention_layers: tuple[int, ...] = ()
    """These attend instead."""
    has_mlp: bool = False
    expert_layers: tuple[int, ...] = ()
    """These have a mixture of MLPs."""
    experts: int = 1
    experts_per_token: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("inner_width", "state_size", "step_rank", "experts"):
            check_integer(name, getattr(self, name), 1)
        check_integer("conv_size", self.conv_size, 2)
        check_integer("The experts per token", self.experts_per_token, 1, self.experts)

    def layer(self, index: int) -> Layer:
        plain = super().layer(index)
        sizes = self.conv_size, self.inner_width, self.state_size, self.step_rank
        state_space = StateSpace(*sizes, self.conv_bias, self.mixer_bias, self.selection_norms)
        mlp: Any = plain.feed_forward if self.has_mlp else None
        if mlp and index in self.expert_layers:
            mlp = Experts(mlp, self.experts, self.experts_per_token)
        return Layer(plain.mixer if index in self.attention_layers else state_space, mlp)
