"""The options of `generate` as the arguments of the one program, for tests that inspect it."""

from specdec.runtime import guidance, inline
from specdec.runtime.sequence import Sequence


def program_arguments(target, prompts, **options):
    """For lowering only: nothing holds the anchors that a running constraint needs."""
    decoder, requests, form = inline.prepare(target, prompts, **options)
    rows = {row: Sequence(decoder, x, target.max_context) for row, x in enumerate(requests)}
    return decoder, guidance.whole(form, rows)[0]
