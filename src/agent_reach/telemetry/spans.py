"""One OpenTelemetry span for each finished call, made after the fact from its record. It never holds a payload."""

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator

from agent_reach import __version__
from agent_reach.model.jobs import Job
from agent_reach.rules.tracing import NO_PARENT, new_context, span_id


class _GivenIds(IdGenerator):
    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


class Spans:
    """The standard OTEL_* variables configure the exporter and the sampler."""

    def __init__(self, service: str) -> None:
        self._ids = _GivenIds()
        resource = Resource.create({"service.name": service, "service.version": __version__})
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("agent_reach")

    def export(self, job: Job) -> None:
        call = job.call
        _, trace_id, caller_span, flags = (job.who.traceparent or new_context(call.trace_id)).split("-")
        parent_id = span_id(call.parent_id) if call.parent_id else caller_span
        self._ids.trace_id, self._ids.span_id = int(trace_id, 16), int(span_id(call.audit_id), 16)
        parent: trace.Span = trace.INVALID_SPAN
        if parent_id != NO_PARENT:
            remote = trace.SpanContext(self._ids.trace_id, int(parent_id, 16), True, trace.TraceFlags(int(flags, 16)))
            parent = trace.NonRecordingSpan(remote)

        operation = "execute_tool" if job.route is None else "invoke_agent"
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.tool.name": call.target,
            "gen_ai.agent.id": call.agent,
            "gen_ai.conversation.id": call.session_id,
            "mcp.method.name": "tools/call" if call.door == "mcp" else None,
            "error.type": call.error.code if call.error else None,
            **{
                f"agent_reach.{name}": getattr(call, name)
                for name in ("audit_id", "tenant", "caller", "status", "attempts")
            },
        }
        span = self._tracer.start_span(
            f"{'tools/call' if call.door == 'mcp' else operation} {call.target}",
            trace.set_span_in_context(parent),
            trace.SpanKind.SERVER,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=int(call.started_at * 1e9),
        )
        for event in call.events[:-1]:
            span.add_event(event.kind, timestamp=int(event.at * 1e9))
        if call.error is not None:
            span.set_status(trace.StatusCode.ERROR, call.error.code)
        span.end(int(call.started_at * 1e9 + (call.duration_ms or 0) * 1e6))

    def close(self) -> None:
        self._provider.shutdown()
