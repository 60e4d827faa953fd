"""Counts of finished calls. Plain dictionaries on the call path; Prometheus's classes only when it scrapes."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agent_reach.model.calls import Call

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)
MAX_TARGETS = 1000
OTHER = "(other)"

Sample = tuple[str, Mapping[str, str], float]

FAMILIES = {
    "calls": ("counter", "Finished calls, refused ones too"),
    "errors": ("counter", "Calls that did not succeed, by error code"),
    "retried_calls": ("counter", "Finished calls that took more than one attempt"),
    "call_duration_seconds": ("histogram", "From admission to the final state, refused calls aside"),
    "unauthenticated": ("counter", "Requests without a valid credential"),
    "tool_executions": ("gauge", "Tool calls running or queued on this node"),
    "agent_instances": ("gauge", "Registered instances that can be given messages"),
    "waiting_messages": ("gauge", "Messages that no instance has been given yet"),
    "open_breakers": ("gauge", "Upstreams that are being spared"),
    "store_up": ("gauge", "Whether this node's latest commit succeeded"),
}


class _Series:
    __slots__ = ("buckets", "retried", "seconds", "statuses")

    def __init__(self) -> None:
        self.statuses: dict[str, int] = {}
        self.buckets = [0] * (len(BUCKETS) + 1)
        self.seconds = 0.0
        self.retried = 0


class Metrics:
    def __init__(self) -> None:
        self._series: dict[tuple[str, str], _Series] = {}
        self._errors: dict[tuple[str, str], int] = {}

    def count(self, call: Call) -> None:
        series = self._series.get((call.tenant, call.target)) or self._new_series(call)
        series.statuses[call.status] = series.statuses.get(call.status, 0) + 1
        if call.error is not None:
            self._errors[call.tenant, call.error.code] = self._errors.get((call.tenant, call.error.code), 0) + 1
        if call.status != "rejected":
            seconds = (call.duration_ms or 0) / 1000
            series.buckets[bisect_left(BUCKETS, seconds)] += 1
            series.seconds += seconds
            series.retried += call.attempts > 1

    def _new_series(self, call: Call) -> _Series:
        """Only a name that was defined, or that an agent served, becomes a label; and only so many."""
        real = call.tool_version is not None or call.agent is not None
        target = call.target if real and len(self._series) < MAX_TARGETS else OTHER
        return self._series.setdefault((call.tenant, target), _Series())

    def samples(self) -> Iterator[Sample]:
        for (tenant, target), series in self._series.items():
            labels = {"tenant": tenant, "target": target}
            for status, count in series.statuses.items():
                yield "calls_total", labels | {"status": status}, count
            yield "retried_calls_total", labels, series.retried
            total = 0
            for bound, count in zip((*map(str, map(float, BUCKETS)), "+Inf"), series.buckets, strict=True):
                yield "call_duration_seconds_bucket", labels | {"le": bound}, (total := total + count)
            yield "call_duration_seconds_count", labels, total
            yield "call_duration_seconds_sum", labels, series.seconds
        for (tenant, code), count in self._errors.items():
            yield "errors_total", {"tenant": tenant, "code": code}, count


def exposition(samples: Sequence[Sample], *, with_process: bool) -> bytes:
    from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest

    class Collector:
        def collect(self) -> Iterator[Any]:
            for name, (kind, meaning) in FAMILIES.items():
                family = Metric(f"agent_reach_{name}", meaning, kind)
                for sample, labels, value in samples:
                    if sample.startswith(name):
                        family.add_sample(f"agent_reach_{sample}", dict(labels), value)
                yield family

    registry = CollectorRegistry()
    registry.register(Collector())
    if with_process:
        ProcessCollector(registry=registry)
    return generate_latest(registry)
