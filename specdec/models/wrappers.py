"""One call that makes a `Model` of the user's own function or Flax module."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from specdec.contracts import Model, ModelInfo
from specdec.errors import SpecdecError, check_integer
from specdec.models.wrapped import FlaxModel, FunctionModel, names_on


def wrap_function(
    function: Callable[[Any, Array], Array],
    params: Any,
    *,
    max_context: int,
    info: ModelInfo | None = None,
) -> Model:
    """A model with no cache: each pass calls `function` on the whole text.

    Args:
        function: `(params, tokens[B, T]) -> logits[B, T, V]`, causal, for any `T` up to
            `max_context`. Texts are padded on the right.
        params: Any pytree of arrays.
        max_context: The longest text.
        info: A name, a tokenizer and EOS ids, such as another model's `info`.
    """
    check_integer("max_context", max_context, 2, 2**30)
    logits = _traced("The function", function, params, _tokens(2, max_context))
    size = _vocab_size("The function", logits, (2, max_context))
    return FunctionModel(params, function, size, max_context, _info(info, "function"))


def wrap_flax(
    module: Any,
    variables: Mapping[str, Any] | None = None,
    *,
    max_context: int,
    counter: str | None = None,
    info: ModelInfo | None = None,
) -> Model:
    """A model from a Linen or NNX module that maps `tokens[1, T]` to `logits[1, T, V]`.

    The module keeps its cache in the "cache" collection (Linen) or in `nnx.Cache` variables. As
    given, that must be the empty cache of one text, with room for `max_context` tokens.

    Args:
        module: It is called with the tokens alone, so it must already be in decoding mode.
        variables: For Linen, all collections, such as `module.init` gives.
        max_context: The longest text.
        counter: The name of the cache variables that count the tokens read, such as "cache_index".
            Naming it promises that the module reads several tokens in one call, and that setting
            those variables back makes it forget the later tokens. Without it, the module reads one
            token a call and is rolled back from a copy: that suits any cache, but verification is
            then no cheaper than plain decoding.
        info: A name, a tokenizer and EOS ids, such as another model's `info`.
    """
    check_integer("max_context", max_context, 2, 2**30)
    call, params, empty = _split(module, variables)
    name = type(module).__name__
    paths = [names_on(path) for path, _ in jax.tree.leaves_with_path(empty)]
    if not paths:
        raise SpecdecError(
            f"{name} has no cache. Initialise it in decoding mode, so that it has a 'cache' "
            "collection or nnx.Cache variables, or use specdec.wrap_function."
        )
    if counter is not None and not any(counter in path for path in paths):
        shown = ", ".join("/".join(path) for path in paths[:8])
        raise SpecdecError(f"No cache variable is called {counter!r:.60}. {name} has {shown}.")
    empty = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), empty)

    shape = (1, 2 if counter else 1)
    hint = " If it reads only one token a call, leave `counter` out." if counter else ""
    logits, after = _traced(name, call, params, empty, _tokens(*shape), hint=hint)
    size = _vocab_size(name, logits, shape)
    if _layout(after) != _layout(empty):
        raise SpecdecError(
            f"A call of {name} changes its cache from {_layout(empty)} to {_layout(after)}. "
            "Allocate the cache at its full size, for a batch of one."
        )
    return FlaxModel(params, call, size, max_context, _info(info, name), empty, counter)


@dataclasses.dataclass(frozen=True)
class _LinenCall:
    module: nn.Module

    def __call__(self, params: Any, cache: Any, tokens: Array) -> tuple[Array, Any]:
        logits, changed = self.module.apply({**params, "cache": cache}, tokens, mutable=["cache"])
        return logits, changed["cache"]


@dataclasses.dataclass(frozen=True)
class _NnxCall:
    graph: Any

    def __call__(self, params: Any, cache: Any, tokens: Array) -> tuple[Array, Any]:
        from flax import nnx

        module = nnx.merge(self.graph, params, cache, copy=True)
        return module(tokens), nnx.state(module, nnx.Cache)


def _split(module: Any, variables: Mapping[str, Any] | None) -> tuple[Callable[..., Any], Any, Any]:
    """A pure function of the weights and the cache, and those two."""
    if isinstance(module, nn.Module):
        if not isinstance(variables, Mapping):
            raise SpecdecError("A Linen module needs its variables: pass what `module.init` gave.")
        params = dict(variables)
        return _LinenCall(module), params, flax.core.unfreeze(params.pop("cache", {}))
    from flax import nnx  # It imports optax, which `import specdec` must not.

    if not isinstance(module, nnx.Module):
        raise SpecdecError(
            f"wrap_flax takes a Linen or NNX module, not {type(module).__name__}. For a function, "
            "use specdec.wrap_function."
        )
    if variables is not None:
        raise SpecdecError("An NNX module holds its own variables. Leave `variables` out.")
    parts: Any = nnx.split(nnx.clone(module), nnx.Cache, ...)
    graph, cache, params = parts
    return _NnxCall(graph), params, cache


def _tokens(batch: int, length: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((batch, length), jnp.int32)


def _traced(name: str, call: Callable[..., Any], *arguments: Any, hint: str = "") -> Any:
    try:
        return jax.eval_shape(call, *arguments)
    except Exception as error:  # The user's code can raise anything.
        raise SpecdecError(
            f"{name} must work under jax.jit on int32 tokens of shape {list(arguments[-1].shape)}, "
            f"but raised {type(error).__name__}: {error!s:.300}{hint}"
        ) from error


def _vocab_size(name: str, logits: Any, tokens: tuple[int, int]) -> int:
    is_float = isinstance(logits, jax.ShapeDtypeStruct) and jnp.issubdtype(logits, jnp.floating)
    if not is_float or logits.shape[:-1] != tokens:
        raise SpecdecError(
            f"For tokens of shape {list(tokens)}, {name} must return one array of float logits, "
            f"[{tokens[0]}, {tokens[1]}, vocabulary], not {_layout(logits)}."
        )
    return logits.shape[-1]


def _layout(tree: Any) -> list[str]:
    return [f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree)]


def _info(info: ModelInfo | None, name: str) -> ModelInfo:
    if not isinstance(info, ModelInfo | None):
        raise SpecdecError(f"info must be a ModelInfo, such as `model.info`, not {info!r:.60}.")
    return ModelInfo(name) if info is None else info
