"""Rounds one at a time, for looking at what a drafter does."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from specdec.contracts import ROOT, Model, State, TextCodec
from specdec.decoding import loop
from specdec.decoding.compiling import announced
from specdec.decoding.stopping import Finish
from specdec.errors import SpecdecError, check_switch
from specdec.prompting import sources
from specdec.prompting.inputs import Prompt
from specdec.results import spelled
from specdec.runtime import guidance, inline
from specdec.runtime.form import Form
from specdec.runtime.request import OPTIONS, check_options, one_prompt
from specdec.runtime.sequence import Sequence
from specdec.text import markup

_TOKENS_BEFORE = 3
_LACKING = "top_logprobs", "prediction", "speculate", "shared"
_EAGER: Any = loop.Decoder.start, loop.Decoder.round, loop.Decoder.reread
_COMPILED = tuple(map(jax.jit, _EAGER))


@dataclasses.dataclass(frozen=True)
class Round:
    """One round of one prompt. A notebook draws its tree. `str` stars the accepted path.

    Attributes:
        guesses: The draft tokens, one for each live node of the draft tree.
        parents: Each node's parent, or -1 for the root.
        path: The nodes that were accepted.
        tokens: What the round added to the answer: the accepted tokens and the bonus token.
        state: The drafter's state afterwards.
    """

    guesses: list[int]
    parents: list[int]
    path: list[int]
    tokens: list[int]
    state: State = dataclasses.field(repr=False)
    _tokenizer: TextCodec | None = dataclasses.field(repr=False)
    _before: list[int] = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        def quoted(tokens: list[int]) -> str:
            return repr(self._tokenizer.decode(tokens) if self._tokenizer else tokens)

        def below(parent: int, depth: int) -> Iterator[str]:
            for node in (node for node, above in enumerate(self.parents) if above == parent):
                mark = "*" if node in self.path else "-"
                yield f"{'  ' * depth}{mark} {quoted([self.guesses[node]])}"
                yield from below(node, depth + 1)

        return "\n".join([*below(ROOT, 0), f"=> {quoted(self.tokens)}"])

    def _repr_html_(self) -> str:
        tokens, parents = list(self.guesses), list(self.parents)
        kinds = [markup.ACCEPTED if n in self.path else markup.DROPPED for n in range(len(tokens))]
        if len(self.tokens) > len(self.path):
            tokens.append(self.tokens[-1])
            parents.append(self.path[-1] if self.path else ROOT)
            kinds.append(markup.OWN)
        shown = self._before[-_TOKENS_BEFORE:]
        root = self._tokenizer.decode(shown) if self._tokenizer else " ".join(map(str, shown))
        labels, texts = [f"…{root}"], {ROOT: self._before}
        for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
            labels.append(spelled(self._tokenizer, texts[parent], token))
            texts[node] = [*texts[parent], token]
        drawn = markup.tree(labels, [markup.KNOWN, *kinds], [0, *(node + 1 for node in parents)])
        return markup.page(drawn, markup.legend(markup.KNOWN, *kinds))._repr_html_()


def rounds(target: Model, prompt: Prompt, *, eager: bool = True, **options: Any) -> Iterator[Round]:
    """Decodes one prompt round by round. Takes the options of `generate`, but for five.

    It has no `stop`, `top_logprobs`, `prediction`, `speculate` or `shared`.

    If `eager`, the drafter's methods run outside `jit`, so `print` and a debugger see real values.
    That is slow: turn it off to only look at the rounds.
    """
    check_switch("eager", eager)
    if not isinstance(stop := options.get("stop"), str | list | tuple | None) or stop:
        raise SpecdecError(
            "rounds takes no stop strings. Leave the loop when you have seen enough."
        )
    listed = one_prompt("rounds", prompt)
    check_options("rounds", options, [name for name in OPTIONS if name not in _LACKING])
    decoder, (request,), form = inline.prepare(target, listed, **options)
    sources.check_one_window(request.prompt)
    return _stepped(decoder, form, Sequence(decoder, request, target.max_context), eager)


def _stepped(decoder: loop.Decoder, form: Form, sequence: Sequence, eager: bool) -> Iterator[Round]:
    inputs, _anchors = guidance.whole(form, {0: sequence})
    inputs = jax.device_put(inputs)
    start, step, reread = _EAGER if eager else _COMPILED
    with announced():
        state = start(decoder, inputs)
    while state.finish[0] == Finish.RUNNING:
        before = int(state.history.length[0])
        text = jax.device_get(state.history.tokens)[0, :before].tolist()
        with announced():
            state, result = step(decoder, state)
        proposal, added = result.review.proposal, int(state.history.length[0]) - before
        live, accepted = int(proposal.count[0]), int(result.review.accepted[0])
        yield Round(
            guesses=proposal.tokens.tolist()[0][:live],
            parents=proposal.parents.tolist()[0][:live],
            path=result.review.path.tolist()[0][: min(accepted, added)],
            tokens=result.tokens.tolist()[0][:added],
            state=state.drafter,
            _tokenizer=decoder.target.info.tokenizer,
            _before=text,
        )
        if state.finish[0] == Finish.CONTEXT and decoder.rereads(inputs):
            state = reread(decoder, inputs, state)
