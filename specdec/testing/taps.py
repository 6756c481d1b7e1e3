"""The check that a head sees in decoding what it saw in training."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specdec.api import generate
from specdec.contracts import Context, Drafter, DrafterWrapper, Model, Proposal, Review, State
from specdec.contracts.trees import with_root
from specdec.decoding.decode import check_plugin
from specdec.errors import SpecdecError
from specdec.models import Transformer
from specdec.ops.rows import pick, write_rows
from specdec.prompting.inputs import Prompt, as_list
from specdec.pytrees import pytree
from specdec.testing.assertions import require


def check_taps(
    drafter: Drafter,
    target: Model,
    model: Transformer,
    prompts: Prompt | Sequence[Prompt],
    *,
    max_new_tokens: int = 24,
    tolerance: float = 1e-3,
) -> None:
    """Raises `AssertionError` unless a drafter gets the hidden states that training would give it.

    A wrong or misplaced state never changes the output: it only lowers acceptance. So this decodes
    greedily, and compares the taps from prefill and from verification with `training.Batch.taps` on
    the same text. It then gives the drafter the text of a late round as a prompt, and requires the
    draft tokens of that round, which holds only if it reads the answer's states as a prompt's.

    Args:
        drafter: One that reads taps, and whose proposal depends on the text alone.
        target: The model as it is loaded for decoding.
        model: The same model as it is loaded for training.
        prompts: Texts on which some draft tokens are accepted.
        max_new_tokens: The length of the answers.
        tolerance: The largest error of a state, as a share of its norm. Raise it for a target that
            is quantized or runs in bfloat16.
    """
    from specdec.training import Batch, Row  # It imports optax.

    check_plugin("drafter", drafter, Drafter, "specdec.drafters.load(name, target)")
    if not drafter.taps:
        raise SpecdecError(f"{type(drafter).__name__} reads no hidden states. Use check_drafter.")
    options: Any = {"drafter": _Watched(drafter), "max_new_tokens": max_new_tokens, "eos_ids": ()}
    results = generate(target, as_list(prompts)[0], **options)
    texts = [[*result.prompt_tokens, *result.tokens] for result in results]
    rows = [Row(max(map(len, texts)), 1) for _ in texts]
    for row, text in zip(rows, texts, strict=True):
        row.add(text)
    trained = np.stack(
        jax.jit(Batch.taps, static_argnums=2)(Batch.of(rows, {}), model, drafter.taps), 2
    )

    starts, proposed = [], []
    for result, text, states in zip(results, texts, trained, strict=True):
        seen, size = result.stats.drafter, len(text) - 1  # The last token has no state.
        errors = np.linalg.norm(seen["taps"][:size] - states[:size], axis=-1)
        for position, tap in np.argwhere(
            ~(errors <= tolerance * np.linalg.norm(states[:size], axis=-1))
        ):
            raise AssertionError(
                f"Tap {drafter.taps[tap]} at position {position} differs between decoding and "
                "training. Check that both models have the same weights."
            )
        # Near the end, a drafter proposes less because there is less room.
        lengths = [n for n in np.flatnonzero(seen["asked"]) if n + drafter.depth < len(text)]
        starts += [text[:n] for n in lengths[-1:]]
        proposed += [seen["proposed"][n] for n in lengths[-1:]]
    require(starts, f"No round had room for {drafter.depth} draft tokens. Raise max_new_tokens.")
    again = generate(target, starts, **options | {"max_new_tokens": drafter.depth + 1})
    for start, tokens, result in zip(starts, proposed, again, strict=True):
        require(
            sorted(tokens) == sorted(result.stats.drafter["proposed"][len(start)]),
            f"After {len(start)} tokens, it proposed other tokens than with that text as its "
            "prompt. Its `observe` and its `init` probably place the taps differently.",
        )


@pytree
class _Watched(DrafterWrapper):
    """Keeps the taps by position, and each proposal by the length of the history before it."""

    def init(self, context: Context) -> State:
        shape = context.history.tokens.shape
        seen = {
            "taps": jnp.float32(jnp.stack(context.taps, 2)),
            "asked": jnp.zeros(shape, bool),
            "proposed": jnp.zeros((*shape, self.slots), jnp.int32),
        }
        return self.drafter.init(context), seen

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        proposal, inner = self.drafter.propose(state[0], context)
        at, count = context.history.length, jnp.minimum(context.room, 1)
        news = {"asked": count > 0, "proposed": jnp.where(proposal.live, proposal.tokens, -1)}
        seen = {name: write_rows(state[1][name], at, x[:, None], count) for name, x in news.items()}
        return proposal, (inner, state[1] | seen)

    def observe(self, state: State, context: Context, review: Review) -> State:
        start = review.distributions.history.length
        taps = pick(jnp.float32(jnp.stack(review.taps, 2)), with_root(review.path + 1, 0))
        taps = write_rows(state[1]["taps"], start - 1, taps, context.history.length - start)
        return self.drafter.observe(state[0], context, review), state[1] | {"taps": taps}

    def report(self, state: State) -> dict[str, jax.Array]:
        return state[1]
