"""Passes each call that this node finishes to the metrics, the spans and the log."""

import asyncio
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from agent_reach.model.errors import ReachError, missing_extra
from agent_reach.model.jobs import Job
from agent_reach.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from agent_reach.telemetry.spans import Spans

log = logging.getLogger("agent_reach.calls")

_LOGGED = {
    "none": frozenset[str](),
    "problems": frozenset({"failed", "unknown", "expired"}),
    "all": frozenset({"succeeded", "failed", "unknown", "expired", "cancelled", "rejected"}),
}


class Telemetry:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.metrics = Metrics()
        self.spans: Spans | None = None
        wanted = environment.get("AGENT_REACH_LOG_CALLS") or "problems"
        if wanted not in _LOGGED:
            raise ReachError("misconfigured", f"AGENT_REACH_LOG_CALLS must be one of: {', '.join(_LOGGED)}.")
        self._logged = _LOGGED[wanted]
        collector = environment.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or environment.get(
            "OTEL_EXPORTER_OTLP_ENDPOINT"
        )
        if collector and environment.get("OTEL_SDK_DISABLED", "").lower() != "true":
            try:
                from agent_reach.telemetry import spans

                self.spans = spans.Spans(environment.get("OTEL_SERVICE_NAME") or "agent-reach")
            except ImportError:
                # Platforms set these variables for every process, which is no reason to refuse to start.
                log.warning("%s", missing_extra("Exporting spans", "otel").message)

    def observe(self, before: Job | None, job: Job) -> None:
        call = job.call
        if call.duration_ms is None or (before is not None and before.call.duration_ms is not None):
            return
        self.metrics.count(call)
        if self.spans is not None:
            self.spans.export(job)
        if call.status in self._logged:
            fields = {
                name: getattr(call, name) for name in ("audit_id", "trace_id", "tenant", "user_id", "duration_ms")
            }
            cause = f" ({call.error.code})" if call.error else ""
            log.info("%s called %r: %s%s", call.caller, call.target, call.status, cause, extra=fields)

    async def close(self) -> None:
        if self.spans is not None:
            await asyncio.to_thread(self.spans.close)
