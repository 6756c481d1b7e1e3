"""specdec. The settings are the fields of `Setup`."""

import dataclasses
import functools
from typing import Any

from specdec.runtime.answers import Answer
from specdec.runtime.prefixes import Plan, Prefixes
from specdec.runtime.requests import BatchFormat

import specdec
from engines import base
from specdec.analysis.bench.timing import warm_up
from specdec.methods.setups import Setup
from specdec.runtime import scheduling

_PREFIX_BYTES = 1 << 30


class Engine(base.Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        specdec.cache_compilations()
        self._load = functools.cache(specdec.load)
        self._built: dict[Setup, tuple[specdec.Model, specdec.Drafter]] = {}
        self._warm: set[str] = set()
        self._prefixes: dict[int, Prefixes] = {}

    def prepare(self, settings: base.Settings, prompt: list[int], answer: base.Answer) -> None:
        if repr(settings) not in self._warm:
            self._warm.add(repr(settings))
            warm_up(self._job(settings, prompt, answer))

    def decode(self, settings: base.Settings, prompt: list[int], answer: base.Answer) -> None:
        job = self._job(settings, prompt, answer)
        if answer.times_prefill:
            job.start()
        else:
            self._start(job, prompt)
        for rounds in (1, answer.limit):
            if not job.finished:
                job.advance(rounds)
                answer.add(job.tokens(0)[len(answer.tokens) :])

    def _start(self, job: scheduling.Job, prompt: list[int]) -> None:
        """The target reads each prompt once for all methods. A drafter reads it anew."""
        target = job.decoder.target
        prefixes = self._prefixes.setdefault(id(target), Prefixes(target, _PREFIX_BYTES))
        prefix, length = prefixes.find(prompt, self.context) or (None, 0)
        prefix = prefix and dataclasses.replace(prefix, drafter=None)
        for _ in job.starting(Plan(prefixes, prefix, length)):
            pass
        job.keep_prompt(prefixes, copy=True)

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
        decoder, (query,) = scheduling.prepare(target, [prompt], drafter=drafter, **limits)
        # One capacity for all prompts, as llama.cpp has.
        form = BatchFormat.of(decoder, 1, self.context)
        return scheduling.Job.of(decoder, form, [Answer(decoder, query)])
