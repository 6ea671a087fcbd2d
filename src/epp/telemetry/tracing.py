"""OpenTelemetry spans for each request. Imported only when tracing is on."""

import logging
import time
from collections.abc import Mapping

from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from epp import __version__
from epp.core.booking import Booking
from epp.core.decision import Decision
from epp.core.errors import Rejected, SetupError
from epp.core.events import RouterObserver
from epp.core.types import Clock, Lease, Outcome, Request

log = logging.getLogger(__name__)

_PROPAGATOR = CompositePropagator([TraceContextTextMapPropagator(), W3CBaggagePropagator()])
_MAX_TEXT = 256
_EXPORT_TIMEOUT_S = 3
"""Also bounds how long a collector that is down can delay our exit."""


class Tracing(RouterObserver):
    def __init__(self, environ: Mapping[str, str], clock: Clock) -> None:
        self._clock = clock
        named = "OTEL_SERVICE_NAME" in environ or "service.name=" in environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        resource = Resource.create(
            {"service.version": __version__} | ({} if named else {"service.name": "epp"})
        )
        self._provider = TracerProvider(_sampler(environ), resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(environ)))
        self._tracer = self._provider.get_tracer("epp", __version__)

    def routed(self, booking: Booking) -> None:
        request, route = booking.request, booking.route
        span = request.state[self] = self._begin(request, booking.decision)
        headers: dict[str, str] = {}
        # Only the trace context is set. The client's baggage header passes through unchanged.
        _PROPAGATOR.inject(headers, set_span_in_context(span))
        route.headers = {**route.headers, **headers}

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        span = self._begin(request, decision)
        span.set_attribute("http.response.status_code", error.code.status)
        span.set_status(StatusCode.ERROR, str(error))
        span.end()

    def first_token(self, lease: Lease) -> None:
        lease.request.state[self].add_event("first token")

    def finished(self, booking: Booking) -> None:
        span: Span = booking.request.state.pop(self)
        lease = booking.lease
        if span.is_recording():
            attributes = {
                "epp.endpoint": lease.endpoint.name,
                "epp.outcome": lease.outcome.value if lease.outcome else None,
                "http.response.status_code": lease.status or None,
                "gen_ai.usage.input_tokens": lease.usage.prompt_tokens,
                "gen_ai.usage.output_tokens": lease.usage.output_tokens,
                "epp.cached_tokens": lease.usage.cached_tokens,
            }
            span.set_attributes({name: value for name, value in attributes.items() if value is not None})
            if lease.outcome is Outcome.FAILED:
                span.set_status(StatusCode.ERROR, f"the model server answered {lease.status}")
        span.end()

    def close(self) -> None:
        """Sends the spans that are left."""
        self._provider.shutdown()

    def _begin(self, request: Request, decision: Decision) -> Span:
        """Starts the request's span. This happens after routing, so it is backdated to the request's arrival."""
        now = time.time_ns()
        arrived = now - int((self._clock() - request.arrived) * 1e9) if request.arrived else now
        caller = _PROPAGATOR.extract(request.headers)
        span = self._tracer.start_span("gateway.request", caller, SpanKind.SERVER, start_time=arrived)
        if span.is_recording():
            span.set_attributes(
                {
                    "epp.request_id": request.id,
                    "url.path": request.path.partition("?")[0][:_MAX_TEXT],
                    "gen_ai.request.model": request.model[:_MAX_TEXT],
                    "epp.target_model": request.target_model[:_MAX_TEXT],
                    "epp.tenant": request.fairness_id[:_MAX_TEXT],
                    "epp.priority": request.priority,
                }
            )
            parent = set_span_in_context(span)
            routing = self._tracer.start_span("gateway.request_orchestration", parent, start_time=arrived)
            routing.set_attribute("epp.plugins_seconds", decision.seconds)
            if decision.route:
                routing.set_attribute("epp.destination", decision.route.addresses())
            routing.end(now)
        return span


def _sampler(environ: Mapping[str, str]) -> ParentBasedTraceIdRatio | None:
    """The Go picker's default sampler. None leaves any other choice to the SDK, which reads the same variables."""
    if (environ.get("OTEL_TRACES_SAMPLER") or "parentbased_traceidratio") != "parentbased_traceidratio":
        return None
    text = environ.get("OTEL_TRACES_SAMPLER_ARG") or "0.1"
    try:
        return ParentBasedTraceIdRatio(float(text))
    except ValueError:
        raise SetupError(f"$OTEL_TRACES_SAMPLER_ARG: {text!r} is not a share from 0 to 1") from None


def _exporter(environ: Mapping[str, str]) -> SpanExporter:
    name = environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp(environ, "ENDPOINT") else "console")
    if name == "console":
        return ConsoleSpanExporter(formatter=lambda span: span.to_json(None) + "\n")
    if name != "otlp":
        raise SetupError(f"$OTEL_TRACES_EXPORTER: {name!r} is not otlp, console or none")
    asked = _otlp(environ, "PROTOCOL") or "grpc"
    protocol = "http/protobuf" if asked.startswith("http") else "grpc"
    if protocol != asked:
        log.warning("the OTLP protocol %r is not supported, so spans are sent by %s", asked, protocol)
    # The exporters read the other variables themselves: the endpoint, headers, certificates and compression.
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(insecure=_plain_text(environ), timeout=_EXPORT_TIMEOUT_S)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(timeout=_EXPORT_TIMEOUT_S)


def _plain_text(environ: Mapping[str, str]) -> bool:
    """Whether OTLP/gRPC goes without TLS. The endpoint's scheme decides, and with none, `INSECURE`.

    With neither it is plain text, as with the Go picker.
    """
    scheme, found, _ = (_otlp(environ, "ENDPOINT") or "http://").partition("://")
    if found and scheme in ("http", "https"):
        return scheme == "http"
    return _otlp(environ, "INSECURE") in ("", "true")


def _otlp(environ: Mapping[str, str], option: str) -> str:
    """An option of the OTLP exporter, in lower case. The variable for traces wins over the general one."""
    value = environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{option}") or environ.get(f"OTEL_EXPORTER_OTLP_{option}")
    return (value or "").strip().lower()
