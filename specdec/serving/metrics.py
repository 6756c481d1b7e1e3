"""What an operator sees: a line of the log for each request, and totals for Prometheus."""

import fastapi
import prometheus_client as prometheus

from specdec.decoding.notices import LOGGER
from specdec.runtime.engine import Engine
from specdec.serving.choices import has_stopped
from specdec.serving.errors import ApiError
from specdec.serving.tally import Tally, drafting_rounds

_SECONDS = tuple(step * 10.0**power for power in range(-2, 3) for step in (1, 2.5, 5))
# vLLM's names, where it has the figure, since dashboards and benchmark clients look for those.
_COUNTERS = {
    "vllm:prompt_tokens": ("Prompt tokens.",),
    "vllm:generation_tokens": ("Tokens of answers.",),
    "vllm:prefix_cache_queries": ("Prompt tokens that were looked up in the cache.",),
    "vllm:prefix_cache_hits": ("Prompt tokens that were cached.",),
    "vllm:spec_decode_num_drafts": ("Rounds with a draft.",),
    "vllm:spec_decode_num_draft_tokens": ("Draft tokens that were verified.",),
    "vllm:spec_decode_num_accepted_tokens": ("Draft tokens that were accepted.",),
    "vllm:spec_decode_num_accepted_tokens_per_pos": ("The same, by depth from 0.", "position"),
    "vllm:request_success": ("Answers that ended.", "finished_reason"),
    "specdec:rounds": ("Rounds, with or without a draft.",),
    "specdec:request_errors": ("Requests that were refused or failed.", "status"),
}


class Metrics:
    """The totals of one server. A request counts once it has been answered."""

    def __init__(self, engine: Engine, name: str) -> None:
        self._name, self._registry = name, prometheus.CollectorRegistry()
        label, registry = ["model_name"], self._registry
        self._counters = {}
        for key, (about, *labels) in _COUNTERS.items():
            self._counters[key] = prometheus.Counter(key, about, label + labels, registry=registry)
            if not labels:  # Clients subtract the totals from before their run.
                self._add(key, 0)
        self._first, self._whole = (
            prometheus.Histogram(key, about, label, registry=registry, buckets=_SECONDS)
            for key, about in (
                ("vllm:time_to_first_token_seconds", "Until a request's first token."),
                ("vllm:e2e_request_latency_seconds", "Until a request's last token."),
            )
        )
        for key, about, count in (
            ("vllm:num_requests_running", "Answers that have a row.", lambda: engine.running),
            ("vllm:num_requests_waiting", "Answers that wait for one.", lambda: engine.waiting),
        ):
            prometheus.Gauge(key, about, label, registry=registry).labels(name).set_function(count)

    def response(self) -> fastapi.Response:
        text = prometheus.generate_latest(self._registry)
        return fastapi.Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    def answered(self, route: str, tally: Tally) -> None:
        stats = tally.stats
        self._add("vllm:prompt_tokens", tally.prompt_tokens)
        self._add("vllm:generation_tokens", tally.completion_tokens)
        self._add("vllm:prefix_cache_queries", tally.prompt_tokens)
        self._add("vllm:prefix_cache_hits", tally.cached_tokens)
        self._add("vllm:spec_decode_num_drafts", drafting_rounds(stats))
        self._add("vllm:spec_decode_num_draft_tokens", stats.drafted)
        self._add("vllm:spec_decode_num_accepted_tokens", stats.accepted)
        self._add("specdec:rounds", stats.rounds)
        for depth, count in enumerate(stats.accepted_by_depth):
            self._add("vllm:spec_decode_num_accepted_tokens_per_pos", count, depth)
        for result in tally.results.values():
            self._add("vllm:request_success", 1, "stop" if has_stopped(result) else "length")
        self._first.labels(self._name).observe(tally.first_seconds)
        self._whole.labels(self._name).observe(tally.seconds)
        LOGGER.info(
            f"{route}: 200, {tally.prompt_tokens} + {tally.completion_tokens} tokens, "
            f"{tally.cached_tokens} cached, {stats.accepted} of {stats.drafted} draft tokens "
            f"accepted, acceptance length {stats.acceptance_length or 0:.2f}, first token after "
            f"{tally.first_seconds:.2f} s, last after {tally.seconds:.2f} s"
        )

    def refused(self, route: str, error: ApiError) -> None:
        self._add("specdec:request_errors", 1, error.status)
        LOGGER.info(f"{route}: {error.for_log()}")

    def _add(self, key: str, count: int, *labels: object) -> None:
        self._counters[key].labels(self._name, *labels).inc(count)
