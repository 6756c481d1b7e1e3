"""The settings of Mamba and of its hybrid Jamba, and the parameters that follow from them."""

import dataclasses
from typing import Any

from specdec.errors import check_integer
from specdec.models.axes import Axis
from specdec.models.config import Parameter, TransformerConfig, declare_parameters
from specdec.models.rotary import Rope


@dataclasses.dataclass(frozen=True)
class MambaConfig(TransformerConfig):
    """State-space layers. The inherited settings describe the parts that a transformer has too.

    The recurrence alone tells positions apart, so attention has no rotary embedding or window.
    """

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


def declare_mamba_parameters(config: MambaConfig) -> dict[str, Any]:
    """The tree of `Mamba.params`. The rows of `expand` alternate between input and gate."""
    tree = declare_parameters(config)
    del tree["positions"]
    shared = tree["layers"][0]

    def layer(index: int) -> dict[str, Any]:
        mixer = {name: shared[name] for name in ("qkv", "out")}
        parts: dict[str, Any] = {"mixer_norm": shared["attention_norm"]}
        parts |= mixer if index in config.attention_layers else _declare_state_space(config)
        if not config.has_mlp:
            return parts
        if index not in config.expert_layers:
            return parts | {name: shared[name] for name in ("mlp_norm", "up", "down")}
        return parts | {
            "mlp_norm": shared["mlp_norm"],
            "router": {"weight": Parameter("matrix", (config.experts, config.width))},
            "experts": ({"up": shared["up"], "down": shared["down"]},) * config.experts,
        }

    return tree | {"layers": tuple(map(layer, range(config.layers)))}


def _declare_state_space(config: MambaConfig) -> dict[str, Any]:
    width, size, rank, states = (
        config.width,
        config.inner_width,
        config.step_rank,
        config.state_size,
    )
    inner = Axis("inner", size, pads=True)

    def dense(shape: tuple[int, int], axes: tuple[Axis | None, ...], bias: bool) -> dict[str, Any]:
        offsets = {"bias": Parameter("plain", shape[:1], axes[:1])} if bias else {}
        return {"weight": Parameter("matrix", shape, axes)} | offsets

    def per_channel(*rows: int) -> Parameter:
        return Parameter("plain", (*rows, size), (*[None] * len(rows), inner))

    parts = {
        "expand": dense((2 * size, width), (inner, None), config.mixer_bias),
        "conv": {"weight": per_channel(config.conv_size)},
        "select": dense((rank + 2 * states, size), (None, inner), False),
        "step": dense((size, rank), (inner, None), True),
        "rates": {"weight": per_channel(states)},
        "skip": {"weight": per_channel()},
        "contract": dense((width, size), (None, inner), config.mixer_bias),
    }
    if config.conv_bias:
        parts["conv"]["bias"] = per_channel()
    if config.selection_norms:
        for name, length in (("step_norm", rank), ("write_norm", states), ("read_norm", states)):
            parts[name] = {"weight": Parameter("plain", (length,))}
    return parts
