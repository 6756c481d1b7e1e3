"""The settings of a transformer, and the parameters that follow from them."""

import dataclasses
import math
from typing import Any, Literal

from specdec.errors import SpecdecError, check_integer
from specdec.models.axes import Axis, Heads
from specdec.models.rotary import Rope

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """A decoder-only transformer. The defaults describe a tiny Llama."""

    vocab_size: int = 256
    width: int = 64
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    mlp_width: int = 128
    max_context: int = 2048

    tied_head: bool = False
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    rope: Rope | None = dataclasses.field(default_factory=Rope)
    """None means a learned table of positions."""
    windows: tuple[int | None, ...] = (None,)
    """How many tokens each layer sees, or None for all. The pattern repeats."""
    window_rope: Rope | None = None
    """Replaces `rope` in the layers that have a window."""
    attention_scale: float | None = None
    """By default, one over the square root of `head_dim`."""
    scale_by_depth: bool = False
    """Also divides the scores of layer `i` by `i + 1`."""
    attention_cap: float | None = None

    activation: str = "silu"
    gated: bool = True
    parallel: bool = False
    """Attention and the MLP both read the layer's input."""

    layer_norm: bool = False
    """LayerNorm with a bias, instead of RMSNorm."""
    norm_eps: float = 1e-6
    head_norms: bool = False
    """Normalises each query and key."""
    output_norms: bool = False
    """Normalises what attention and the MLP add to the residual stream."""

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        sizes = "vocab_size width layers heads kv_heads head_dim mlp_width max_context"
        for name in sizes.split():
            check_integer(name, getattr(self, name), 1)
        if not isinstance(self.windows, tuple) or not self.windows:
            raise SpecdecError("windows must be a tuple with a size or None for each layer.")
        for window in self.windows:
            if window is not None:
                check_integer("A window", window, 1)
        if self.heads % self.kv_heads:
            raise SpecdecError(
                f"{self.heads} attention heads cannot share {self.kv_heads} key and value heads "
                "evenly. The first must be a multiple of the second."
            )
        if self.activation not in ACTIVATIONS:
            raise SpecdecError(f"activation must be one of {ACTIVATIONS}, not {self.activation!r}.")
        for rope in filter(None, (self.rope, self.window_rope)):
            dims = rope.dims(self.head_dim)
            if dims % 2 or not 0 < dims <= self.head_dim:
                raise SpecdecError(
                    f"Rotary embeddings need an even number of dimensions from 2 to the head's "
                    f"{self.head_dim}, not {dims}."
                )

    def window(self, layer: int) -> int | None:
        return self.windows[layer % len(self.windows)]

    def layer_rope(self, layer: int) -> Rope | None:
        return self.window_rope if self.window(layer) and self.window_rope else self.rope

    def layer_scale(self, layer: int) -> float:
        scale = self.head_dim**-0.5 if self.attention_scale is None else self.attention_scale
        return scale / (layer + 1) if self.scale_by_depth else scale


@dataclasses.dataclass(frozen=True)
class Parameter:
    """The declaration of one array. A matrix or table is `[outputs, inputs]` until it is stored.

    A table has a row for each token. Plain arrays stay float32 at every precision.
    """

    kind: Literal["matrix", "table", "plain"]
    shape: tuple[int, ...]
    axes: tuple[Axis | None, ...] = ()
    """Along which axes it may be split over a mesh. With none, every device has a copy."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def declare_parameters(config: TransformerConfig) -> dict[str, Any]:
    """The tree of `Transformer.params`, with a `Parameter` for each array.

    The rows of `qkv` go by key head: its queries, its key, its value. Those of a gated `up`
    alternate between gate and value.
    """

    def module(weight: Parameter, bias: bool = False) -> dict[str, Parameter]:
        offsets = Parameter("plain", weight.shape[:1], weight.axes[:1])
        return {"weight": weight} | ({"bias": offsets} if bias else {})

    def widen(outputs: int, axis: Axis, bias: bool) -> dict[str, Parameter]:
        return module(Parameter("matrix", (outputs, config.width), (axis, None)), bias)

    def narrow(inputs: int, axis: Axis, bias: bool) -> dict[str, Parameter]:
        return module(Parameter("matrix", (config.width, inputs), (None, axis)), bias)

    def norm(size: int) -> dict[str, Parameter]:
        return module(Parameter("plain", (size,)), config.layer_norm)

    width, head_dim = config.width, config.head_dim
    queries = Heads("heads", config.kv_heads, queries=config.heads // config.kv_heads)
    fused = dataclasses.replace(queries, with_kv=True)
    mlp = Axis("mlp", config.mlp_width, pads=True)
    layer = {
        "attention_norm": norm(width),
        "qkv": widen((config.heads + 2 * config.kv_heads) * head_dim, fused, config.qkv_bias),
        "out": narrow(config.heads * head_dim, queries, config.out_bias),
        "mlp_norm": norm(width),
        "up": widen(config.mlp_width * (2 if config.gated else 1), mlp, config.mlp_bias),
        "down": narrow(config.mlp_width, mlp, config.mlp_bias),
    }
    if config.head_norms:
        layer |= {"query_norm": norm(head_dim), "key_norm": norm(head_dim)}
    if config.output_norms:
        layer |= {"out_norm": norm(width), "down_norm": norm(width)}

    table_axes = (Axis("vocab", config.vocab_size), Axis("table_width", width))
    table = module(Parameter("table", (config.vocab_size, width), table_axes))
    tree = {"embedding": table, "layers": (layer,) * config.layers, "final_norm": norm(width)}
    if not config.tied_head:
        tree["head"] = table
    if config.rope is None:
        tree["positions"] = module(Parameter("plain", (config.max_context, width)))
    return tree
