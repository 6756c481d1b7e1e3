"""Fitting a draft model to the target's vocabulary."""

import dataclasses

import jax.numpy as jnp

from specdec.contracts import Cache, Model, Nodes, Scores, TextCodec
from specdec.contracts.model import ModelWrapper
from specdec.errors import SpecdecError
from specdec.pytrees import pytree, static

# Versions of one tokenizer often rename a few reserved tokens.
_RENAMED_SHARE = 0.01


def check_same_tokenizer(draft: Model, target: Model) -> None:
    """Refuses a draft that would read the text as other tokens, and so be of no use.

    Special and reserved tokens may differ, as they do between a base model and its fine-tuned
    versions: that costs a few draft tokens at most. Without tokenizers there is nothing to check.
    """
    if draft.has_encoder and not target.has_encoder:
        raise SpecdecError(
            f"The draft {draft.info.name} has an encoder, and the target {target.info.name} has no "
            "source for it to read. Use a draft from the target's family."
        )
    ours, theirs = draft.info.tokenizer, target.info.tokenizer
    if ours is None or theirs is None or ours.vocabulary == theirs.vocabulary:
        return
    own, wanted = _learned_tokens(ours), _learned_tokens(theirs)
    used = set(wanted.values())
    moved = [token for token, index in own.items() if wanted.get(token, index) != index]
    renamed = [token for token, index in own.items() if token not in wanted and index in used]
    if moved or len(renamed) > _RENAMED_SHARE * len(wanted):
        example = min(moved or renamed, key=ours.vocabulary.__getitem__)
        raise SpecdecError(
            f"The draft {draft.info.name} has a different tokenizer from the target "
            f"{target.info.name}: {len(moved) + len(renamed):,} ids mean other tokens, such as "
            f"{ours.vocabulary[example]} ({example!r}). Use a draft from the target's family, or "
            "wrap this one in specdec.drafters.translate(draft, target). The command's option for "
            "that is --translate."
        )


def _learned_tokens(tokenizer: TextCodec) -> dict[str, int]:
    added = tokenizer.added_ids
    return {token: index for token, index in tokenizer.vocabulary.items() if index not in added}


@pytree
class Resized(ModelWrapper):
    """A model whose logits are cut or padded to `size`. It reads ids it lacks as its last one."""

    size: int = static()

    @property
    def vocab_size(self) -> int:
        return self.size

    def extend(
        self, cache: Cache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, Cache]:
        own = self.model.vocab_size
        nodes = dataclasses.replace(nodes, tokens=jnp.minimum(nodes.tokens, own - 1))
        scores, cache = self.model.extend(cache, nodes, taps)
        padding = ((0, 0), (0, 0), (0, max(self.size - own, 0)))
        logits = jnp.pad(scores.logits[..., : self.size], padding, constant_values=-jnp.inf)
        return dataclasses.replace(scores, logits=logits), cache


def fitted(draft: Model, target: Model) -> Model:
    return draft if draft.vocab_size == target.vocab_size else Resized(draft, target.vocab_size)
