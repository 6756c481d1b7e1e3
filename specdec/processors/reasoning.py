"""Processors that depend on where a chat's reasoning starts and ends."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.contracts import Model, Processor
from specdec.errors import SpecdecError, set_integer
from specdec.processors.constraints import Grammar
from specdec.pytrees import pytree, replace_unchecked
from specdec.text.syntax import HARMONY, Syntax
from specdec.text.turn_grammar import after_reasoning, names_reasoning

_LEAD = 3
"""After so many tokens of an answer's words, an opening tag is only one of them."""


@pytree
class ThinkingBudget(Processor):
    """Closes a chat's reasoning with its tag, after which the model answers.

    Attributes:
        tokens: The most tokens between the tags.
    """

    tokens: int
    _opening: int = dataclasses.field(default=-1, init=False, repr=False)
    _closing: int = dataclasses.field(default=-1, init=False, repr=False)
    _is_open: bool = dataclasses.field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        set_integer(self, "tokens", 0)

    @classmethod
    def blank(cls) -> "ThinkingBudget":
        """One that never acts."""
        return replace_unchecked(cls(0), _closing=0)

    def prepare(self, target: Model, eos_ids: Sequence[int]) -> "ThinkingBudget":
        if self._closing < 0:
            raise SpecdecError(
                "A thinking budget needs a chat whose template has tags for reasoning, such as "
                "</think>, that are tokens. Leave it out. For gpt-oss, set reasoning_effort."
            )
        return self

    def init(self, prompt: Int[Array, " C"], vocab_size: int) -> tuple[Array, Array, Array]:
        """Whether it is reasoning, the tokens of reasoning, and those of words."""
        return jnp.asarray(self._is_open), jnp.int32(0), jnp.int32(0)

    def apply(self, state: Any, logits: Float[Array, " V"]) -> Float[Array, " V"]:
        is_open, spent, _ = state
        only_closing = jnp.where(jnp.arange(len(logits)) == self._closing, 0.0, -jnp.inf)
        return jnp.where(is_open & (spent >= self.tokens), only_closing, logits)

    def advance(self, state: Any, token: Int[Array, ""]) -> tuple[Array, Array, Array]:
        was_open, spent, words = state
        opens = (token == self._opening) & (words < _LEAD)
        is_open = jnp.where(was_open, token != self._closing, opens)
        return is_open, spent + (was_open & is_open), words + ~(was_open | is_open)


def fitted(processor: Any, syntax: Syntax | None) -> Any:
    """`processor` for the answer to one prompt. A constraint starts after the reasoning."""
    if syntax is None:
        return processor
    tags, ids = syntax.thinking, syntax.ids
    if isinstance(processor, ThinkingBudget) and tags and {tags.opening, tags.closing} <= {*ids}:
        own = {"_opening": ids[tags.opening], "_closing": ids[tags.closing]}
        return replace_unchecked(processor, _is_open=syntax.starts_in_reasoning, **own)
    if isinstance(processor, Grammar) and (tags or syntax.calls is HARMONY):
        is_whole = type(processor) is Grammar and names_reasoning(processor.lark, syntax)
        return processor if is_whole else Grammar(after_reasoning(processor.lark, syntax))
    return processor
