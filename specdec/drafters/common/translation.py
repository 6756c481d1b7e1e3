"""A draft with another tokenizer, through the shared tokens (Timor et al., arXiv 2502.05202)."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from specdec.contracts import Cache, Model, ModelInfo, Nodes, Scores, TextCodec
from specdec.contracts.model import ModelWrapper
from specdec.decoding.decode import check_plugin
from specdec.errors import SpecdecError
from specdec.models.encoder import refuse_encoder
from specdec.pytrees import pytree, static
from specdec.text.tokenizer import turn_end


@pytree
class Translated(ModelWrapper):
    """What `translate` makes. Both tables have an entry for each of the target's tokens."""

    ids: Int[Array, " V"] = dataclasses.field(repr=False)
    """The model's own token that is read instead."""
    shared: Bool[Array, " V"] = dataclasses.field(repr=False)
    """Whether that is the same token, so that it can be proposed."""
    info: ModelInfo = static()

    exact = False

    @property
    def vocab_size(self) -> int:
        return self.ids.shape[0]

    def extend(
        self, cache: Cache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, Cache]:
        tokens = jnp.take(self.ids, nodes.tokens, mode="clip")
        scores, cache = self.model.extend(cache, dataclasses.replace(nodes, tokens=tokens), taps)
        logits = jnp.take(scores.logits, self.ids, axis=-1, mode="clip")
        return dataclasses.replace(scores, logits=jnp.where(self.shared, logits, -jnp.inf)), cache


def translate(draft: Model, target: Model) -> Model:
    """`draft` as a model over the target's tokens. Drafting with it leaves the output as it is.

    It proposes only tokens that spell the same text in both vocabularies, and the target's end
    of a turn for its own. It reads a token that it lacks as the longest ending that it has, or
    else as its EOS.
    """
    check_plugin("draft", draft, Model, "specdec.load(name)")
    check_plugin("target", target, Model, "specdec.load(name)")
    refuse_encoder(draft, "Translating a draft model's tokens")
    own, wanted = _spellings(draft), _spellings(target)
    own_ids, wanted_ids = _ids_by_spelling(own), _ids_by_spelling(wanted)
    common = own_ids.keys() & wanted_ids.keys()
    if not common:
        raise SpecdecError(
            f"{draft.info.name} shares no token with {target.info.name}. Use another draft."
        )
    boundary, end = turn_end(draft.info) or 0, turn_end(target.info)
    ids, shared = np.full(target.vocab_size, boundary, np.int32), np.zeros(target.vocab_size, bool)
    for index, (text, is_text) in wanted.items():
        endings = ((text[i:], is_text) for i in range(len(text) if is_text else 1))
        ids[index] = next((own_ids[ending] for ending in endings if ending in own_ids), boundary)
    shared[[wanted_ids[spelling] for spelling in common]] = True
    if draft.info.eos_ids and end is not None:
        shared[ids == boundary] = False
        ids[end], shared[end] = boundary, True
    name = f"{draft.info.name} (translated)"
    info = ModelInfo(name, target.info.tokenizer, target.info.eos_ids)
    return Translated(draft, jnp.asarray(ids), jnp.asarray(shared), info)


_Spelling = tuple[str, bool]
"""A token's text and True; or, for a special token or part of a character, its name and False."""


def _spellings(model: Model) -> dict[int, _Spelling]:
    """By id. Where two tokens spell the same, the one with the shorter name comes later."""
    tokenizer: TextCodec | None = model.info.tokenizer
    if tokenizer is None:
        raise SpecdecError(
            f"{model.info.name} has no tokenizer.json, so its tokens cannot be translated. If its "
            "ids mean what the other model's do, use the draft as it is."
        )
    # Many decoders drop the leading space of a text, so each token is decoded after another.
    anchor = tokenizer.encode("a", special_tokens=False)
    skip = len(tokenizer.decode(anchor))
    spellings = {}
    for name, index in sorted(tokenizer.vocabulary.items(), key=lambda x: (-len(x[0]), x[1])):
        if index < model.vocab_size:
            text = tokenizer.decode([*anchor, index])[skip:]
            is_text = bool(text) and "\N{REPLACEMENT CHARACTER}" not in text
            spellings[index] = (text if is_text else name, is_text)
    return spellings


def _ids_by_spelling(spellings: Mapping[int, _Spelling]) -> dict[_Spelling, int]:
    return {spelling: index for index, spelling in spellings.items()}
