"""Rollouts for the trainers of Tunix. It needs `specdec[tunix]`."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl import common, reshard
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput
from tunix.rl.utils import get_pytree_mesh_info

from specdec.checkpoints.arrays import from_arrays
from specdec.contracts import Drafter, Model, Sampling
from specdec.drafters import auto
from specdec.errors import SpecdecError, check_integer
from specdec.integrations.tunix_models import config_of, tensors_of
from specdec.models.sharding import DATA, MODEL
from specdec.results import Result
from specdec.runtime import sizing
from specdec.runtime.engine import Engine
from specdec.runtime.inline import DEFAULT_BATCH
from specdec.runtime.scoring import score

__all__ = ["Rollout"]

_PAD = -1
"""Tunix masks every token with this id, so it must be one that no prompt or answer has."""
_MOST_ROWS = 64


class Rollout(BaseRollout):
    """Samples from the actor with an `Engine`. Pass it as `ClusterConfig(rollout_engine=...)`.

    Tunix gives the first four arguments. For the others, pass a `functools.partial` of the class.

    Args:
        rollout_actor: Tunix's Llama3, Qwen2 or Qwen3, with or without qwix's LoRA.
        tokenizer: Any that Tunix takes.
        mesh: Its axis "tp" splits the layers, and its other axes the rows.
        rollout_config: That of training.
        drafter: A drafter, a function from the target to one, or "auto". None drafts nothing.
        quantize: As in `specdec.load`. Rollouts then come from a rounded copy of the policy.
        batch_size: By default, the number of prompts in the first call, from 8 to 64.
        memory_bytes: As in `Engine`. By default, up to a quarter of what is free at that call.

    Attributes:
        engine: It is made by the first call of `generate`.
    """

    def __init__(
        self,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh | None = None,
        rollout_config: RolloutConfig | None = None,
        *,
        drafter: Drafter | Callable[[Model], Drafter] | Literal["auto"] | None = None,
        quantize: str | None = None,
        batch_size: int | None = None,
        memory_bytes: int | None = None,
    ) -> None:
        if isinstance(drafter, str) and drafter != "auto":
            raise SpecdecError(f"drafter must be 'auto', None or a drafter, not {drafter!r:.60}.")
        self._actor, self._mesh, self._config = rollout_actor, mesh, config_of(rollout_actor)
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        self._training = rollout_config or RolloutConfig()
        self._drafter, self._quantize = drafter, quantize
        self._batch_size, self._memory_bytes = batch_size, memory_bytes
        self._lock, self._calls = threading.Lock(), 0
        self._read: list[weakref.ref] = []
        """The arrays that the engine's weights were made from."""
        self.engine: Engine | None = None

    def generate(
        self, prompts: Sequence[str], rollout_config: RolloutConfig, **kwargs: Any
    ) -> RolloutOutput:
        """Answers each prompt with the weights as they are now, and with a seed of its own."""
        config, encoded = rollout_config, [self._encode(str(prompt)) for prompt in prompts]
        sampling = _sampling(config)
        options: dict[str, Any] = {
            "sampling": sampling,
            "max_new_tokens": config.max_tokens_to_generate,
            "eos_ids": config.eos_tokens or [self.eos_id()],
        }
        handles = []
        try:
            with self._lock:  # Agents call from many threads.
                engine = self._current(len(encoded))
                seeds, target = self._seeds(config.seed, len(encoded)), engine.target
                for ids, seed in zip(encoded, seeds, strict=True):
                    handles.append(engine.submit(ids, seed=seed, **options))
            results = [handle.result() for handle in handles]
        finally:
            for handle in handles:
                handle.cancel()
        # As in Tunix's own sampler, an answer stops before its EOS.
        tokens = [x.tokens[: -1 if x.finish_reason == "eos" else None] for x in results]
        logprobs = [
            np.array(_tempered(target, result, sampling)[: len(ids)], np.float32)
            for result, ids in zip(results, tokens, strict=True)
            if config.return_logprobs
        ]
        return RolloutOutput(
            text=[self._tokenizer.decode(ids) for ids in tokens],
            logits=None,
            tokens=[np.array(ids, np.int32) for ids in tokens],
            left_padded_prompt_tokens=_left_padded(encoded, config.max_prompt_length),
            logprobs=logprobs if config.return_logprobs else None,
        )

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array
    ) -> jax.Array:
        """By the trainer's own forward pass, at the temperature of training, as GRPO's loss is."""
        return common.compute_per_token_logps(
            *nnx.split(self.model()),
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            pad_id=self.pad_id(),
            eos_id=self.eos_id(),
            temperature=self._training.temperature,
        )

    def update_params(self, params: Any, filter_types: tuple[Any, ...] | None = None) -> None:
        """Takes a state of the actor, which the next `generate` converts.

        Tunix may call this where copies through the host are forbidden.
        """
        own = nnx.state(self.model(), filter_types or ...)
        if not _are_same(jax.tree.leaves(own), jax.tree.leaves(params)):
            model = nnx.clone(self.model())  # It may be the trainer's, which must stay as it is.
            nnx.update(model, jax.device_put(params, jax.tree.map(lambda x: x.sharding, own)))
            self._model = model

    def pad_id(self) -> int:
        """-1, and not the tokenizer's, which may be its end of a turn."""
        return _PAD

    def eos_id(self) -> int:
        """The tokenizer's."""
        return self._tokenizer.eos_id()

    def model(self) -> nnx.Module:
        """The actor itself, or a copy if rollouts have a mesh of their own."""
        return self._model

    @functools.cached_property
    def _model(self) -> nnx.Module:
        """Made only now, since the trainer restores its checkpoint after it has made this class."""
        if get_pytree_mesh_info(nnx.state(self._actor)) is None:
            return self._actor
        return reshard.reshard_model_to_mesh(self._actor, self._mesh)

    def _current(self, prompts: int) -> Engine:
        """Tunix calls `update_params` only for a copy, so the arrays tell what has changed."""
        model = self.model()
        arrays = jax.tree.leaves(nnx.state(model, nnx.Param))
        if self.engine is None:
            self.engine = self._new_engine(model, prompts)
        elif not _are_same([each() for each in self._read], arrays):
            target: Any = self.engine.target
            self.engine.update(target=target.with_arrays(tensors_of(model)))
        self._read = [*map(weakref.ref, arrays)]
        return self.engine

    def _new_engine(self, model: nnx.Module, prompts: int) -> Engine:
        dtype, mesh = self._training.data_type or _dtype(model), _mesh_for(self._mesh)
        target = from_arrays(
            self._config, tensors_of(model), dtype=dtype, quantize=self._quantize, mesh=mesh
        )
        rows = self._batch_size or min(max(prompts, DEFAULT_BATCH), _MOST_ROWS)
        drafter: Any = self._drafter
        if isinstance(drafter, str):
            drafter = auto(target, batch_size=1 if target.skips_dead_tokens else rows)
        elif callable(drafter):
            drafter = drafter(target)
        # A power of two, so that the next launch has the same shapes.
        memory = self._memory_bytes or 1 << (sizing.free_bytes(target) // 8).bit_length()
        return Engine(target, drafter=drafter, batch_size=rows, memory_bytes=memory)

    def _encode(self, prompt: str) -> list[int]:
        """As Tunix's own sampler does."""
        start = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids([*start, *self._tokenizer.encode(prompt)])

    def _seeds(self, seed: Any, count: int) -> list[int]:
        """Tunix repeats each prompt, and passes the same seed in every call."""
        if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
            seed = jax.random.key_data(seed)
        entropy = None if seed is None else np.ravel(seed).tolist()
        for each in entropy or ():
            check_integer("The seed", each, 0, 2**64 - 1)
        self._calls += 1
        sequence = np.random.SeedSequence(entropy, spawn_key=(self._calls,))
        return sequence.generate_state(count, np.uint64).tolist()


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return [*map(id, first)] == [*map(id, second)]


def _dtype(model: Any) -> Any:
    if jax.default_backend() != "cpu":
        return getattr(model.config, "dtype", model.embedder.input_embedding.dtype)
    # Each weight stays as precise as it is, and one that LoRA has changed is float32.
    return None


def _mesh_for(mesh: Mesh | None) -> Mesh | None:
    if mesh is None or mesh.empty or [*mesh.devices.flat] == jax.local_devices()[:1]:
        return None
    names = mesh.axis_names
    devices = np.moveaxis(mesh.devices, names.index("tp"), -1) if "tp" in names else mesh.devices
    return Mesh(devices.reshape(-1, mesh.shape.get("tp", 1)), (DATA, MODEL))


def _sampling(config: RolloutConfig) -> Sampling:
    if config.top_p is None:  # Tunix's own sampler is then greedy.
        return Sampling()
    return Sampling(config.temperature, max(config.top_k or 0, 0), config.top_p)


def _tempered(target: Model, result: Result, sampling: Sampling) -> Any:
    """The log-probabilities that the trainer computes: after the temperature, before filters."""
    unfiltered = Sampling(sampling.temperature)
    if sampling.temperature in (0, 1):
        return result.logprobs
    if sampling == unfiltered:
        return result.sampled_logprobs
    return score(target, result.prompt_tokens, result.tokens, sampling=unfiltered).sampled_logprobs


def _left_padded(prompts: list[list[int]], width: int) -> np.ndarray:
    longest = max(map(len, prompts))
    width = width if longest <= width else 1 << (longest - 1).bit_length()
    return np.array([[_PAD] * (width - len(ids)) + ids for ids in prompts], np.int32)
