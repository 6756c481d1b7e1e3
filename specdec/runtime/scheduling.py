"""Runs checked prompts through the compiled loop, whole or in slices."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh

from specdec.contracts import Cache, Drafter, Model, Sampling, Verifier
from specdec.decoding import hosts, loop, parallel
from specdec.decoding.decode import make_decoder
from specdec.decoding.prefill import CHUNK
from specdec.decoding.statistics import Stats
from specdec.decoding.stopping import Finish
from specdec.errors import SpecdecError, check_integer
from specdec.io import memory
from specdec.models.sharding import DATA, MODEL, mesh_of
from specdec.pytrees import tree_bytes
from specdec.results import Result, Transcript
from specdec.runtime import inputs

DEFAULT_BATCH = 8
DEFAULT_TOKENS = 256
_NEGLIGIBLE_BYTES = 1 << 24  # Asking for free memory would show in the time of so small a decode.


class Job:
    """One batch. Call `run`, or `start` and then `advance` until `finished`."""

    def __init__(
        self,
        decoder: loop.Decoder,
        request: loop.Request,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        stops: tuple[str, ...],
    ) -> None:
        self.decoder, self.request = decoder, request
        self._programs: Any = loop if mesh_of(decoder) is None else parallel
        self._prompts, self._seeds, self._stops = prompts, seeds, stops
        tokenizer = decoder.target.info.tokenizer
        self._transcripts = [Transcript(tokenizer, prompt, stops) for prompt in prompts]
        self._stopped: dict[int, int] = {}
        self._state: loop.LoopState | None = None
        self._decoded: Any = None
        self._reports: dict[str, jax.Array] = {}

    def run(self) -> list[Result]:
        """Decodes to the end: as one program, unless the host has to watch for stop strings."""
        if self._stops:
            self.start()
            while not self.finished:
                self.advance(1)
        else:
            self._receive(self._programs.run(self.decoder, self.request))
        return self.results()

    def start(self) -> None:
        """Prefills the prompts, and returns when that is done."""
        self._state = jax.block_until_ready(self._programs.start(self.decoder, self.request))

    def advance(self, rounds: int) -> None:
        """Runs up to `rounds` more rounds, and fetches their tokens."""
        assert self._state is not None, "call start first"
        self._state, decoded = self._programs.advance(self.decoder, self._state, rounds)
        self._receive(decoded)
        if self.finished:
            self._state = None
        elif self._stopped:
            self._state = parallel.with_finish(self._state, self._decoded.finish)

    @property
    def finished(self) -> bool:
        return self._decoded is not None and bool((self._decoded.finish != Finish.RUNNING).all())

    def tokens(self, row: int) -> list[int]:
        return self._decoded.tokens[row, : self._length(row)].tolist()

    def from_drafter(self, row: int) -> list[bool]:
        return Stats.from_log(self._decoded.log[row, : self._length(row)], {}).from_drafter

    def text_so_far(self, row: int, count: int) -> str:
        """The text that the first `count` tokens make certain."""
        tokens, finish = self.tokens(row), self._decoded.finish[row]
        if count < len(tokens) or finish == Finish.RUNNING:
            return self._transcripts[row].certain(tokens[:count])
        return self._transcripts[row].text(tokens[:-1] if finish == Finish.EOS else tokens)

    def results(self) -> list[Result]:
        decoded, reports, results = self._decoded, jax.device_get(self._reports), []
        for row, prompt in enumerate(self._prompts):
            tokens, finish = self.tokens(row), Finish(decoded.finish[row])
            report = {k: v[row].item() if v.ndim == 1 else v[row] for k, v in reports.items()}
            result = Result(
                text=self.text_so_far(row, len(tokens)),
                tokens=tokens,
                prompt_tokens=prompt,
                logprobs=decoded.logprobs[row, : len(tokens)].tolist(),
                finish_reason=cast(Any, finish.name.lower()),
                seed=self._seeds[row],
                exact=self.decoder.target.exact and self.decoder.verifier.exact,
                stats=Stats.from_log(decoded.log[row, : len(tokens)], report),
                _tokenizer=self.decoder.target.info.tokenizer,
            )
            results.append(result)
        return results

    def _length(self, row: int) -> int:
        return self._stopped.get(row, int(self._decoded.lengths[row]))

    def _receive(self, decoded: loop.Decoded) -> None:
        # Reports can be large, so they stay on the device until the end.
        self._reports = decoded.drafter
        self._decoded = jax.tree.map(np.array, dataclasses.replace(decoded, drafter={}))
        finish = self._decoded.finish
        for row, transcript in enumerate(self._transcripts):
            tokens = self.tokens(row)
            if row not in self._stopped:
                spoken = tokens[:-1] if finish[row] in (Finish.EOS, Finish.NOT_FINITE) else tokens
                if (length := transcript.stop_length(spoken)) is not None:
                    self._stopped[row] = length
            if row in self._stopped:
                finish[row] = Finish.STOP
            elif finish[row] == Finish.NOT_FINITE:
                raise SpecdecError(
                    f"{self.decoder.target.info.name} gave NaN or infinite logits at new token "
                    f"{len(tokens)}. Check its weights, or load it with dtype='float32'."
                )


def plan(
    target: Model,
    prompts: Sequence[Any],
    *,
    drafter: Drafter | None = None,
    verifier: Verifier | None = None,
    sampling: Sampling | None = None,
    max_new_tokens: int = DEFAULT_TOKENS,
    seed: int | Sequence[int] | None = None,
    stop: str | Sequence[str] | None = None,
    eos_ids: Sequence[int] | None = None,
    chat: bool = True,
    batch_size: int | None = None,
) -> Iterator[Job]:
    """Checks everything at once, and then gives a job for each batch. See `generate`."""
    if eos_ids is None:
        eos_ids = target.info.eos_ids if isinstance(target, Model) else ()
    decoder = make_decoder(target, drafter, verifier, sampling, eos_ids)
    check_integer("max_new_tokens", max_new_tokens, 0)
    mesh = cast(Mesh | None, mesh_of(decoder))
    shards = 1 if mesh is None else mesh.shape[DATA]
    batch = min(len(prompts), DEFAULT_BATCH * shards) if batch_size is None else batch_size
    check_integer("batch_size", batch, 1)
    stops, seeds = inputs.stop_strings(target, stop), inputs.seeds_for(seed, len(prompts))
    encoded = [
        inputs.encode(target, prompt, chat, f"Prompt {i}" if len(prompts) > 1 else "The prompt")
        for i, prompt in enumerate(prompts)
    ]
    capacity = inputs.bucket(target, max(map(len, encoded)) + max_new_tokens)
    batch += -batch % shards
    check_memory(target, batch, capacity, decoder.drafter.slots)
    if mesh is not None:
        hosts.check_same_on_hosts(decoder, (encoded, max_new_tokens, batch, stops))
        seeds = hosts.from_first_host(decoder, np.array(seeds, np.uint64)).tolist()
        decoder = parallel.spread(decoder, mesh)

    def job(rows: slice) -> Job:
        request = inputs.make_request(encoded[rows], seeds[rows], max_new_tokens, batch, capacity)
        return Job(decoder, request, encoded[rows], seeds[rows], stops)

    return (job(slice(first, first + batch)) for first in range(0, len(encoded), batch))


def single_job(caller: str, target: Model, prompt: inputs.Prompt, options: dict[str, Any]) -> Job:
    listed, single = inputs.as_list(prompt)
    if not single:
        raise SpecdecError(f"{caller} takes one prompt. Use generate for a list of them.")
    return next(plan(target, listed, **options))


def check_memory(target: Model, batch: int, capacity: int, slots: int = 0) -> None:
    """Refuses a batch whose target's cache and logits alone would not fit."""
    cache = _empty_cache.eval_shape(target, batch, capacity, max(CHUNK, slots + 1))
    loop_bytes = batch * (32 * capacity + 4 * (slots + 1) * target.vocab_size)
    needed = loop_bytes + tree_bytes(cache)
    if needed < _NEGLIGIBLE_BYTES:
        return
    mesh = cast(Mesh | None, mesh_of(target))
    if mesh is not None and jax.default_backend() != "cpu":
        leaves = [leaf for leaf in jax.tree.leaves(target) if isinstance(leaf, jax.Array)]
        is_split = any(not leaf.is_fully_replicated for leaf in leaves)
        needed //= mesh.shape[DATA] * (mesh.shape[MODEL] if is_split else 1)
    available = memory.available_bytes()
    if available is not None and needed > available:
        raise SpecdecError(
            f"The cache for {batch:,} rows of {capacity:,} tokens needs {needed / 1e9:,.1f} GB, "
            f"and {available / 1e9:,.1f} GB is available. Lower batch_size or max_new_tokens."
        )


@jax.jit(static_argnums=(1, 2, 3))
def _empty_cache(model: Model, batch: int, capacity: int, slots: int) -> Cache:
    """Under `jit` only so that each shape is traced once."""
    return model.init_cache(batch, capacity, slots)
