"""This module keeps Prometheus metrics by observing the engine."""

import attrs
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from executor import AsyncEngine, Result
from phases import Step, VerifyPlan


class Metrics:
    def __init__(self, engine: AsyncEngine) -> None:
        self.registry = CollectorRegistry()  # With one each, two servers can share a process.
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"specphase_{name}", meaning, labels, registry=self.registry)

        self._seconds = counter("phase_seconds", "The host's time in each phase", "phase")
        self._transitions = counter("transitions", "Steps taken", "source", "target")
        self._drafted = counter("drafted_tokens", "Draft tokens that the target verified")
        self._accepted = counter("accepted_tokens", "Draft tokens that the target accepted")
        self._results = counter("results", "Results that a client waited for", "finish_reason")
        self._tokens = counter("tokens", "Tokens of those results", "kind")
        self._preemptions = counter("preemptions", "Preemptions of those results")
        unfinished = Gauge("specphase_unfinished_requests", "Running or waiting", registry=self.registry)
        unfinished.set_function(lambda: engine.unfinished)
        self._pages = Gauge("specphase_kv_pages", "The KV pool's pages", ["use"], registry=self.registry)
        self._engine = engine.engine
        self._note_pool()
        self._engine.observe(self._note_step)

    def note_result(self, result: Result) -> None:
        self._results.labels(result.finish_reason).inc()
        self._preemptions.inc(result.stats.preemptions)
        self._tokens.labels("prompt").inc(result.prompt_tokens)
        self._tokens.labels("cached").inc(result.stats.cached_tokens)
        self._tokens.labels("output").inc(len(result.token_ids))

    def _note_step(self, step: Step) -> None:
        self._seconds.labels(step.row.target).inc(step.seconds)
        self._transitions.labels(step.row.source, step.row.target).inc()
        if isinstance(verify := step.plan.parts[0], VerifyPlan):
            self._drafted.inc(sum(verify.draft_lens))
            self._accepted.inc(sum(len(pick.path) for pick in step.picks))
        self._note_pool()

    def _note_pool(self) -> None:
        for use, pages in attrs.asdict(self._engine.pool).items():
            self._pages.labels(use).set(pages)
