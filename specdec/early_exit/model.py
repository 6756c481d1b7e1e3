"""A transformer in which each token runs only as many layers as a policy asks for."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec import ops
from specdec.contracts import Cache, Drawing, History, Model, Nodes, Noise, Sampling, Scores
from specdec.decoding.decode import check_plugin
from specdec.drafters.common.vocabulary import check_same_tokenizer, fitted
from specdec.early_exit import skipped_kv
from specdec.early_exit.heads import ExitHeads, check_heads, checked_layers, through_lens
from specdec.early_exit.parts import check_transformer, reach, when
from specdec.early_exit.policies import Exit, Policy, probabilities
from specdec.early_exit.views import Derived
from specdec.errors import SpecdecError, check_integer, set_integer
from specdec.models import KVCache
from specdec.models.layers import Hidden
from specdec.ops.reductions import at_token, first_argmax
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static

_RULED_OUT = -1e30
_LAST_LABEL = 2**32 - 1  # Sampling labels its noise by position, from the other end.


@pytree
class ExitCache:
    """The KV cache, the queue of tokens with skipped layers, and the draft model's cache."""

    kv: KVCache
    queue: skipped_kv.Queue | None
    draft: Cache
    prompt: Int[Array, " B"]
    """The position of the prompt's last token."""
    exits: Int[Array, "B entries"]
    """The layer after which each entry's next token was chosen."""


@pytree
class _Pass:
    """A forward pass between two stages. A stage is the layers from one exit to the next."""

    kv: KVCache
    queue: skipped_kv.Queue | None
    hidden: Hidden
    """Each token's hidden state. A token that has exited keeps the one that it exited with."""
    going: Bool[Array, "B T"]
    """The live tokens that have not exited."""
    exits: Int[Array, "B T"]
    outputs: Float[Array, "B T V"] | Hidden
    """The latest exit's logits, or else what the head is to read."""


@pytree
class EarlyExit(Derived):
    """Stops after some layers when its policy says so. Lossy as a target, and exact as a draft.

    Prompts run through all layers. A token's logits depend neither on its batch nor on the block
    that it is verified in, but a stage is saved only if no token of the pass needs it.

    Attributes:
        policy: `Confirm`, `Calm`, `Converged`, `Ponder` or your own.
        layers: After how many layers the policy is asked. By default, wherever there are heads, or
            else after every layer.
        heads: From `specdec.load`. Without a tuned lens, exits use the model's own norm and head.
        draft: Proposes the next token. A token that leaves then emits that one for certain.
        queue: How many tokens may wait for the layers that they skipped. They catch up within a
            later token's pass, which keeps the cache exact. With 0, the skipped layers' keys and
            values are instead filled in from the exit state, as in CALM.
    """

    policy: Policy
    layers: Any = static(default=None)
    _: dataclasses.KW_ONLY
    heads: ExitHeads | None = None
    draft: Model | None = None
    queue: int = static(default=16)

    exact = False
    is_paged = False  # Its entries depend on more than the text, so rows cannot share them.

    def __post_init__(self) -> None:
        check_transformer(self.model)
        check_plugin("policy", self.policy, Policy, "specdec.early_exit.Calm(0.9)")
        depth = self.model.config.layers
        default = getattr(self.heads, "layers", range(1, depth))
        check_heads(self.heads, self.model, (), self.policy.part)
        layers = checked_layers(default if self.layers is None else self.layers, depth)
        object.__setattr__(self, "layers", layers)
        check_heads(self.heads, self.model, layers)
        set_integer(self, "queue", 0, 256)
        if self.queue and self.model.config.is_recurrent:
            raise SpecdecError(
                "A recurrent state cannot take in a token after later ones, so no token can wait "
                "for skipped layers. Pass queue=0, or --exit_queue=0."
            )
        if self.draft is not None:
            check_plugin("draft", self.draft, Model, "specdec.load(name)")
            check_same_tokenizer(self.draft, self.model)
        if self.policy.needs_draft != (self.draft is not None):
            need = "needs a draft. Pass" if self.draft is None else "reads no draft. Leave out"
            raise SpecdecError(f"{type(self.policy).__name__} {need} draft=.")

    @property
    def max_context(self) -> int:
        return min(self.model.max_context, (self.draft or self.model).max_context)

    @property
    def shared_layers(self) -> int:
        """How many leading layers compute just what the whole model's do."""
        return self.layers[0]

    def init_cache(self, batch: int, capacity: int, slots: int) -> ExitCache:
        # A layer that lags behind needs its sliding window from that far back.
        kv = self.model.init_cache(batch, capacity, slots + self.queue)
        cache = self.around(kv, capacity, slots)
        draft = self.draft and self.draft.init_cache(batch, capacity, slots)
        return dataclasses.replace(cache, draft=draft)

    def with_regime(self, cache: ExitCache, regime: Array) -> ExitCache:
        return dataclasses.replace(cache, kv=self.model.with_regime(cache.kv, regime))

    def around(self, kv: KVCache, capacity: int, slots: int) -> ExitCache:
        """A cache that continues the whole model's."""
        queue = None
        if self.queue:
            queue = skipped_kv.Queue.empty(
                self.model, kv.length, len(self.layers), self.queue, slots
            )
        exits = jnp.zeros((len(kv.length), capacity + slots), jnp.int32)
        return ExitCache(kv, queue, None, kv.length, exits)

    def extend(
        self, cache: ExitCache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, ExitCache]:
        for tap in taps:
            check_integer("A tap below the first exit", tap, 0, self.shared_layers)
        # Entries are numbered as in the KV cache: the committed text, and then the slots.
        model, first = self.model, cache.kv.length + nodes.start
        drafted, draft = self._propose(cache.draft, nodes)
        states, kv = model.run_layers(model.embed(nodes), cache.kv, nodes, range(self.layers[0]))
        live, hidden = jnp.arange(nodes.tokens.shape[1]) < nodes.count[:, None], states[-1]
        has_logits = self.policy.reads_logits and not nodes.is_prompt
        now = _Pass(
            kv=kv,
            queue=cache.queue and cache.queue.enter(first, hidden, nodes),
            hidden=hidden,
            going=live,
            exits=jnp.full(live.shape, model.config.layers, jnp.int32),
            outputs=jnp.zeros((*live.shape, self.vocab_size), jnp.float32)
            if has_logits
            else hidden,
        )
        decide = functools.partial(self._decide, nodes, cache.prompt, drafted)
        now = decide(0, now, states[-2:][0])
        for stage in range(len(self.layers)):
            now = self._run_stage(stage, now, nodes, decide)

        prompt = cache.prompt
        if nodes.is_prompt:
            prompt = jnp.where(nodes.count > 0, first + nodes.count, prompt)
        exits = skipped_kv.write_ring(cache.exits, first, now.exits, nodes.count)
        scores = Scores(self._logits(now, nodes, drafted[0]), tuple(states[tap] for tap in taps))
        return scores, ExitCache(now.kv, now.queue, draft, prompt, exits)

    def commit(self, cache: ExitCache, count: Array, path: Array | None = None) -> ExitCache:
        length, exits = cache.kv.length, cache.exits
        return ExitCache(
            kv=self.model.commit(cache.kv, count, path),
            queue=cache.queue and cache.queue.commit(length, count, path),
            draft=self.draft and self.draft.commit(cache.draft, count, path),
            prompt=cache.prompt,
            exits=exits if path is None else skipped_kv.keep_path(exits, length, count, path),
        )

    def report(self, cache: ExitCache) -> dict[str, Array]:
        answer = History(cache.exits, cache.kv.length).window(cache.prompt, cache.exits.shape[1])
        tokens = jnp.maximum(cache.kv.length - cache.prompt, 1)
        return {"exit_layers": answer, "mean_exit_layer": jnp.maximum(answer, 0).sum(1) / tokens}

    def _propose(self, cache: Cache, nodes: Nodes) -> tuple[tuple[Any, Any], Cache]:
        """The token that the draft would draw after each node, and its probability."""
        if self.draft is None:
            return (None, None), None
        scores, cache = fitted(self.draft, self.model).extend(cache, nodes)
        logits, drawing = scores.logits.astype(jnp.float32), _drawing(nodes)
        slots = nodes.start[:, None] + jnp.arange(nodes.tokens.shape[1])
        sees = jnp.tri(slots.shape[1], dtype=bool)[None]
        if not nodes.is_chain:
            lineage = pick(ops.lineage_of(nodes.parents), slots)
            sees = pick(lineage.swapaxes(1, 2), slots).swapaxes(1, 2)

        def draw(i: Array, drafted: tuple[Array, Array]) -> tuple[Array, Array]:
            path, sampling = jnp.where(sees[:, i], nodes.tokens, -1), drawing.sampling
            penalized = sampling.penalized(logits[:, i], drawing.history, path)
            token = first_argmax(
                sampling.perturbed(penalized, drawing.noise, nodes.positions[:, i] + 1)
            )
            prob = at_token(probabilities(penalized), token)
            return drafted[0].at[:, i].set(token), drafted[1].at[:, i].set(prob)

        nothing = jnp.zeros(slots.shape, jnp.int32), jnp.zeros(slots.shape, jnp.float32)
        return lax.fori_loop(0, nodes.count.max(), draw, nothing), cache

    def _decide(
        self, nodes: Nodes, prompt: Array, drafted: tuple, stage: int, now: _Pass, previous: Hidden
    ) -> _Pass:
        """Asks the policy which tokens leave before `stage`."""
        if nodes.is_prompt or stage == len(self.layers):
            return now
        layer, count, reads_logits = self.layers[stage], reach(now.going), self.policy.reads_logits
        outputs = through_lens(self.heads, layer, now.hidden, count)
        if reads_logits:
            outputs = self.model.logits(outputs, count)
        at = Exit(
            self.model,
            self.heads,
            layer,
            now.hidden,
            previous,
            nodes.positions,
            nodes.positions - prompt[:, None],
            _keys(nodes, layer),
            outputs if reads_logits else None,
            now.outputs if reads_logits and stage else None,
            *drafted,
        )
        leaves = now.going & self.policy.leaves(at)
        return dataclasses.replace(
            now,
            going=now.going & ~leaves,
            exits=jnp.where(leaves, layer, now.exits),
            outputs=jnp.where(now.going[..., None], outputs, now.outputs),
        )

    def _run_stage(self, stage: int, now: _Pass, nodes: Nodes, decide: Any) -> _Pass:
        """Runs a stage and the exit after it, if any token is left for them."""
        model, wanted = self.model, reach(now.going)
        layers = range(*(*self.layers, model.config.layers)[stage : stage + 2])
        if now.queue is not None:
            # A row whose queue would overflow takes all its tokens through the stage, exited or
            # not.
            is_full = now.queue.overflows(now.kv.length + nodes.start, nodes.count)
            wanted = jnp.where(is_full, nodes.count, wanted)

        def run(now: _Pass) -> _Pass:
            if now.queue is None:
                states, kv = skipped_kv.run_going(
                    model, now.hidden, now.kv, nodes, layers, now.going
                )
                queue = None
            else:
                states, kv, queue = now.queue.run(model, now.kv, nodes, stage, layers, wanted)
            hidden = jnp.where(now.going[..., None], states[-1], now.hidden)
            now = dataclasses.replace(now, kv=kv, queue=queue, hidden=hidden)
            return decide(stage + 1, now, states[0])

        def fill(now: _Pass) -> _Pass:
            kv = skipped_kv.fill(model, now.hidden, now.kv, nodes, layers, wanted)
            return dataclasses.replace(now, kv=kv)

        if nodes.is_prompt:
            return run(now)
        now = when((wanted > 0).any(), run, now)
        return now if self.queue else when((wanted < nodes.count).any(), fill, now)

    def _logits(self, now: _Pass, nodes: Nodes, proposed: Array | None) -> Float[Array, "B T V"]:
        going, model = now.going[..., None], self.model
        if nodes.is_prompt:
            return model.logits(now.hidden, nodes.count)
        if proposed is not None:
            # Certain, since any other logits would bias a rejection rule that judges this model.
            is_proposed = jnp.arange(self.vocab_size) == proposed[..., None]
            logits = jnp.where(is_proposed, 0, _RULED_OUT).astype(jnp.float32)
        elif self.policy.reads_logits:
            logits = now.outputs
        else:
            return model.logits(jnp.where(going, now.hidden, now.outputs), nodes.count)

        def finish(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            return jnp.where(going, model.logits(carry[1], reach(now.going)), carry[0]), carry[1]

        return when(going.any(), finish, (logits, now.hidden))[0]


def _drawing(nodes: Nodes) -> Drawing:
    """Outside the loop, greedy with the seed 0."""
    zeros = jnp.zeros_like(nodes.count)
    return nodes.drawing or Drawing(
        History(nodes.tokens, zeros), Sampling(), Noise.from_seeds(zeros)
    )


def _keys(nodes: Nodes, layer: int) -> Array:
    def row(words: Array, positions: Array) -> Array:
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        key = jax.random.fold_in(key, jnp.uint32(_LAST_LABEL - layer))
        return jax.vmap(jax.random.fold_in, (None, 0))(key, positions)

    return jax.vmap(row)(_drawing(nodes).noise.keys, nodes.positions)
