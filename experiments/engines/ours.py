"""specdec. The settings are the fields of `Setup`."""

import functools
from typing import Any

import specdec
from engines import base
from specdec.analysis.bench.timing import warm_up
from specdec.methods.setups import Setup
from specdec.runtime import scheduling


class Engine(base.Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        specdec.cache_compilations()
        self._load = functools.cache(specdec.load)
        self._built: dict[Setup, tuple[specdec.Model, specdec.Drafter]] = {}
        self._warm: set[tuple[str, tuple[int, ...]]] = set()

    def prepare(self, settings: base.Settings, prompt: list[int], answer: base.Answer) -> None:
        job = self._job(settings, prompt, answer)
        key = repr(settings), job.request.prompts.tokens.shape
        if key not in self._warm:
            self._warm.add(key)
            warm_up(job)

    def decode(self, settings: base.Settings, prompt: list[int], answer: base.Answer) -> None:
        job = self._job(settings, prompt, answer)
        job.start()
        for rounds in (1, answer.limit):
            if not job.finished:
                job.advance(rounds)
                answer.add(job.tokens(0)[len(answer.tokens) :])

    def _job(
        self, settings: base.Settings, prompt: list[int], answer: base.Answer
    ) -> scheduling.Job:
        drafts = () if settings["method"] == "plain" else (self.draft,)
        setup = Setup(target=self.target, draft=drafts, **settings)
        if setup not in self._built:
            target = setup.load_target(self._load)
            self._built[setup] = (
                target,
                setup.options(target, setup.load_drafts(self._load))["drafter"],
            )
        target, drafter = self._built[setup]
        limits = {"max_new_tokens": answer.limit, "eos_ids": answer.eos_ids}
        return next(scheduling.plan(target, [prompt], drafter=drafter, **limits))
