"""Sends spans where the standard OTEL_* variables say. Without them the SDK is never imported."""

import os
import threading
from importlib.metadata import entry_points

import structlog
from opentelemetry.trace import Tracer

log = structlog.get_logger()

_FLUSH_S = 2.0  # a collector that is down must not hold up the exit
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class SpanExport:
    """A fault in these variables is only a warning: a platform may set them for every program."""

    def __init__(self, worker_name: str) -> None:
        self.tracer: Tracer | None = None
        if names := _exporter_names():
            try:
                self._start(names, worker_name)
            except Exception as error:  # an exporter may raise anything at its settings
                log.warning("spans are not exported", reason=str(error))

    def close(self) -> None:
        if self.tracer is not None:
            flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
            flushing.start()
            flushing.join(_FLUSH_S)

    def _start(self, names: list[str], worker_name: str) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        ours = {"service.name": "denoised-worker", "service.instance.id": worker_name}
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        installed = entry_points(group="opentelemetry_traces_exporter")
        if missing := [name for name in names if name not in installed.names]:
            raise ValueError(
                f"The exporter {missing[0]} is not installed. Install its package, or set "
                "OTEL_TRACES_EXPORTER=otlp and OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf."
            )
        for name in names:
            self._provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
        self.tracer = self._provider.get_tracer("denoised.worker")
        log.info("exporting spans", exporters=names)


def _exporter_names() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    chosen = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "")
    protocol = _otlp("PROTOCOL") or "http/protobuf"
    names = [name for name in chosen.replace(",", " ").split() if name != "none"]
    return [_OTLP.get(protocol, protocol) if name == "otlp" else name for name in names]


def _otlp(setting: str) -> str | None:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{setting}")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{setting}") or general
