"""Reads one of Tunix's models as a config and tensors of transformers."""

import dataclasses
import inspect
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from flax import nnx
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3

from specdec.checkpoints.export import to_host
from specdec.checkpoints.tensors import ComputedTensor
from specdec.errors import SpecdecError

_CONTEXT = 2**17
"""Tunix's models state none."""
_FAMILIES = {
    llama3.Llama3: ("llama", llama3),
    qwen2.Qwen2: ("qwen2", qwen2),
    qwen3.Qwen3: ("qwen3", qwen3),
}
_RENAMINGS = {
    r"^embedder\.input_embedding": "embed_tokens.weight",
    r"^final_norm": "norm",
    r"\.attn\.": ".self_attn.",
    r"\.([qkv])_bias$": r".\1_proj.bias",
    r"\.router\.": ".gate.",
    r"\.(w|kernel)$": ".weight",
    r"\.mlp\.(\w+_proj)$": r".mlp.experts.{}.\1.weight",
}


def config_of(model: nnx.Module) -> dict[str, Any]:
    """The config.json of the function that the trainer computes."""
    kind = next((kind for kind in _FAMILIES if isinstance(model, kind)), None)
    if kind is None:
        raise SpecdecError(
            f"Rollout runs Tunix's Llama3, Qwen2 and Qwen3, not {type(model).__name__}. For "
            "another model, use specdec.models.from_arrays and Engine.update."
        )
    (model_type, module), own = _FAMILIES[kind], model.config  # type: ignore[attr-defined]
    config = {
        "model_type": model_type,
        "vocab_size": own.vocab_size,
        "hidden_size": own.embed_dim,
        "intermediate_size": own.hidden_dim,
        "num_hidden_layers": own.num_layers,
        "num_attention_heads": own.num_heads,
        "num_key_value_heads": own.num_kv_heads,
        "head_dim": own.head_dim,
        "max_position_embeddings": _CONTEXT,
        "rms_norm_eps": own.norm_eps,
        "rope_theta": _rope_theta(kind, module, own),
        "tie_word_embeddings": not hasattr(model, "lm_head"),
    }
    if getattr(own, "num_experts", None) is None:
        return config
    return config | {
        "model_type": "qwen3_moe",
        "num_experts": own.num_experts,
        "num_experts_per_tok": own.num_experts_per_tok,
        "moe_intermediate_size": own.hidden_dim,
        "norm_topk_prob": True,
    }


def _rope_theta(kind: type, module: ModuleType, config: Any) -> float:
    """Tunix's Llama3 and Qwen3 never read their config's, and take the default of `apply_rope`."""

    def without_one() -> Any:
        model = kind(dataclasses.replace(config, num_layers=1, rope_theta=None), rngs=nnx.Rngs(0))
        ids = jnp.zeros((1, 1), jnp.int32)
        return model(ids, ids, None, jnp.ones((1, 1, 1), bool))[0]

    if hasattr(config, "use_flash_attention"):  # It needs longer inputs, and a TPU.
        config = dataclasses.replace(config, use_flash_attention=False)
    if not hasattr(module, "apply_rope"):
        return config.rope_theta
    try:
        jax.eval_shape(without_one)
    except TypeError:
        return config.rope_theta
    used = inspect.signature(module.apply_rope).parameters["rope_theta"].default
    if used != config.rope_theta:
        warnings.warn(
            f"Tunix trains this {kind.__name__} with a rope_theta of {used:,}, not its config's "
            f"{config.rope_theta:,}, so rollouts use that too. docs/rollouts.md has the remedy.",
            stacklevel=2,
        )
    return used


def tensors_of(model: nnx.Module) -> dict[str, Any]:
    """Each matrix is merged with its LoRA factors and transposed only when it is read."""
    return dict(
        pair
        for path, module in nnx.iter_modules(model)
        for field, value in vars(module).items()
        if _is_weight(value)
        for pair in _tensors(model, module, (*map(str, path), field))
    )


def _is_weight(value: Any) -> bool:
    is_quantized = isinstance(getattr(value, "array", None), qwix.QArray)
    return is_quantized or (isinstance(value, nnx.Param) and not isinstance(value, nnx.LoRAParam))


def _tensors(model: nnx.Module, module: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    name, field = ".".join(path), path[-1]
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    weight = getattr(module, field).value
    weight = weight if isinstance(weight, jax.Array) else weight.array
    if weight.ndim == 1 or field == "input_embedding":
        yield name, weight
    elif "{}" in name:
        for i in range(len(weight)):
            yield name.format(i), _matrix(weight, weight.shape[1], None, i)
    else:
        inputs = weight.shape[0] * (weight.shape[1] if "o_proj" in path else 1)
        factors: list[Any] = [getattr(module, f"{field}_lora_{x}", None) for x in "ab"]
        lora = None if factors[0] is None else (*(x.value for x in factors), _alpha(model, path))
        yield name, _matrix(weight, inputs, lora)


def _alpha(model: nnx.Module, path: tuple[str, ...]) -> float:
    """qwix stores it only in the rules of the class that it has made."""
    rules = getattr(getattr(model, "_qwix_provider", None), "_rules", ())
    operation = "dot_general" if path[-1] == "kernel" else "einsum"
    for rule in rules:
        if re.fullmatch(rule.module_path, "/".join(path[:-1])) and (
            not rule.op_names or operation in rule.op_names
        ):
            return rule.alpha
    raise SpecdecError(
        f"No rule of qwix gives the LoRA alpha of {'.'.join(path)}. Make the actor with "
        "qwix.apply_lora_to_model, of qwix 0.1.10 or later."
    )


def _matrix(weight: Any, inputs: int, lora: Any, expert: int | None = None) -> ComputedTensor:
    """`[outputs, inputs]`, of a weight whose first axes are its inputs."""
    is_plain = isinstance(weight, jax.Array) and lora is None
    size = math.prod(weight.shape[expert is not None :])

    def compute() -> Any:
        values = weight if is_plain else _merged(weight, lora)
        # On a CPU, NumPy's views copy nothing.
        values = to_host(values) if jax.default_backend() == "cpu" else values
        return (values if expert is None else values[expert]).reshape(inputs, -1).T

    dtype = weight.dtype.name if is_plain else "float32"
    return ComputedTensor(Path(), 0, dtype, (size // inputs, inputs), compute)


@jax.jit
def _merged(weight: Any, lora: Any) -> jax.Array:
    values = qwix.dequantize(weight) if isinstance(weight, qwix.QArray) else weight
    values = values.astype(jnp.float32)
    if lora is None:
        return values
    a, b, alpha = (jnp.asarray(x, jnp.float32) for x in lora)
    update = jnp.tensordot(a, b, 1, precision="highest").reshape(values.shape)
    return values + alpha / len(b) * update
