"""One prompt, decoded plainly and speculatively in turns, for the demo and for notebooks."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from specdec import clock
from specdec.contracts import Drafter, Model
from specdec.errors import SpecdecError
from specdec.prompting import inputs
from specdec.prompting.inputs import Prompt
from specdec.results import Result
from specdec.runtime.jobs import Job, single_job
from specdec.text.markup import Span


@dataclasses.dataclass
class Side:
    """One of the two decodes, with the seconds of its own turns."""

    title: str
    job: Job
    seconds: float = 0.0

    @property
    def result(self) -> Result:
        """The answer as far as it has come."""
        return self.job.results()[0]

    @property
    def spans(self) -> list[Span]:
        return self.result._spans()

    @property
    def speed(self) -> float:
        return self.job.length(0) / self.seconds if self.seconds else 0.0

    @property
    def figures(self) -> str:
        return f"{self.job.length(0)} tokens, {self.speed:.1f} tokens/s"


class Race:
    """The sides take turns on the machine. Making one compiles both and runs the prefill, untimed.

    Takes the options of `generate`. A `target` among them is a lossy model for the second side.
    """

    def __init__(
        self, target: Model, /, prompt: Prompt, drafter: Drafter | None, **options: Any
    ) -> None:
        if options.get("max_new_tokens") == 0:
            raise SpecdecError("A race needs max_new_tokens of at least 1.")
        options["seed"] = inputs.seeds_for(options.get("seed"), 1)
        rival = options.pop("target", target)
        self.plain, self.fast = self.sides = [
            Side(title, single_job("A race", model, prompt, options | {"drafter": each}))
            for title, model, each in (("Plain", target, None), ("Speculative", rival, drafter))
        ]
        for side in self.sides:
            side.job.warm_up()
            side.job.start()

    def turns(self) -> Iterator[Side]:
        """Gives a round to the side that has had less time, and yields it. No clock runs then."""
        while running := [side for side in self.sides if not side.job.finished]:
            side = min(running, key=lambda side: side.seconds)
            side.seconds += clock.timed(side.job.advance, 1)[1]
            yield side

    def verdict(self) -> tuple[str, str]:
        """The speed-up, and the sentences that follow it."""
        plain, fast, result = self.plain, self.fast, self.fast.result
        decoder, sampling = fast.job.decoder, fast.job.sequences[0].request.sampling
        if plain.result.tokens == result.tokens:
            sameness = "The tokens are the same."
        elif not result.exact:
            sameness = "The tokens differ: this method is lossy."
        elif not (decoder.verifier.shares_noise or sampling.is_greedy):
            sameness = "The tokens differ: this verifier keeps the distribution, not the sample."
        else:
            sameness = f"The tokens differ. {explain_mismatch(decoder.target.skips_dead_tokens)}"
        return (
            f"Speed-up: {fast.speed / plain.speed:.2f}x",
            f" ({fast.speed:.1f} against {plain.speed:.1f} tokens/s). {sameness} "
            f"{result.stats.accepted} of {len(result.tokens)} were drafted, for an acceptance "
            f"length of {result.stats.tokens_per_round:.2f}.",
        )


def explain_mismatch(native: bool) -> str:
    """Why a method that should give plain decoding's tokens gave others."""
    if native:
        cause = "On the native CPU kernels rounding cannot do that, so a plug-in is at fault."
    else:
        cause = "Outside the native CPU kernels, rounding can flip a near tie: try dtype=float32."
    return f"{cause} Test a verifier of your own with specdec.testing.check_verifier."
