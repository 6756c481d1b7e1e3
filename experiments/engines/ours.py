"""specdec. The settings are the fields of `Setup`."""

import functools
from typing import Any

import specdec
from engines import base
from specdec.methods.setups import Setup
from specdec.runtime import jobs
from specdec.runtime.form import Form


class Engine(base.Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        specdec.cache_compilations()
        self._load = functools.cache(specdec.load)
        self._built: dict[Setup, tuple[specdec.Model, specdec.Drafter]] = {}
        self._warm: set[tuple[str, Form]] = set()

    def prepare(self, settings: base.Settings, prompt: list[int], answer: base.Answer) -> None:
        job = self._job(settings, prompt, answer)
        if (key := (repr(settings), job.form)) not in self._warm:
            self._warm.add(key)
            job.warm_up()

    def decode(self, settings: base.Settings, prompt: list[int], answer: base.Answer) -> None:
        job = self._job(settings, prompt, answer)
        job.start()
        while not job.finished:
            job.advance(answer.limit if answer.tokens else 1)
            answer.add(job.tokens(0)[len(answer.tokens) :])

    def _job(self, settings: base.Settings, prompt: list[int], answer: base.Answer) -> jobs.Job:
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
        return next(jobs.plan(target, [prompt], drafter=drafter, **limits))
