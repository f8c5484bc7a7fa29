"""Makes each call an OpenTelemetry client span, with a server span beneath it.

The spans go to the global tracer provider, and the context travels by the global propagator. The
hooks run on the threads that `_rpc/plugins.pyx` names, and share no state between calls.
"""

import threading
from typing import Any

from rpcfast._rpc.agent import OTEL
from rpcfast._rpc.plugins import CallInfo, Interceptor, Plugin
from rpcfast._worker import lifecycle
from rpcfast._worker.worker import Worker
from rpcfast.profiler._buffer import text_of

try:
    from opentelemetry import context, propagate, trace
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "rpcfast.otel needs the extra 'otel'. In rpcfast's checkout, run: pip install \".[otel]\"",
        name=error.name,
    ) from error

__all__ = ["install"]

# `rpc.system` is the older name, by which many backends still recognize an RPC.
_SYSTEM = {"rpc.system.name": "rpcfast", "rpc.system": "rpcfast"}
_lock = threading.Lock()


def install() -> None:
    """Trace the calls that this process makes and serves. Call it on each worker, at any time."""
    lifecycle.for_every_worker(_add_plugin)


def _add_plugin(worker: Worker) -> None:
    with _lock:
        if OTEL not in worker.agent.plugins:
            worker.agent.add_plugin(_Tracing(worker.agent.own.name))


def _encodable(text: str) -> str:
    """Exporters write UTF-8, and one lone surrogate would cost a whole batch of spans."""
    return text.encode(errors="backslashreplace").decode()


class _Tracing(Plugin):
    def __init__(self, own_name: str) -> None:
        self.key, self.follows, self.sees_every_request = OTEL, True, True
        self._own_name, self._tracer = own_name, trace.get_tracer("rpcfast")

    def _start(self, info: CallInfo, kind: Any, parent: Any, attributes: dict[str, str]) -> Any:
        method = _encodable(info.full_name())
        attributes |= _SYSTEM | {"rpc.method": method}
        return self._tracer.start_span(method, parent, kind, attributes)

    def calling(self, info: CallInfo) -> Interceptor | None:
        if info.is_system:
            return None
        attributes = {"server.address": info.peer.name, "rpcfast.mode": info.mode or ""}
        client = _Client()
        client.span = self._start(info, trace.SpanKind.CLIENT, None, attributes)
        carrier: dict[str, str] = {}
        propagate.inject(carrier, trace.set_span_in_context(client.span))
        client.key, client.data, client.watches = OTEL, carrier or None, True
        return client

    def serving(self, info: CallInfo, data: Any) -> Interceptor | None:
        if info.is_system:
            return None
        parent = propagate.extract(data or {})
        attributes = {"server.address": self._own_name, "client.address": info.peer.name}
        server = _Server()
        server.span = self._start(info, trace.SpanKind.SERVER, parent, attributes)
        # The request has a context of its own, which ends with it, so there is nothing to detach.
        context.attach(trace.set_span_in_context(server.span, parent))
        return server


class _Client(Interceptor):
    span: Any

    def ended(self, info: CallInfo, data: Any) -> None:
        _end(self.span, info.error)


class _Server(Interceptor):
    span: Any

    def target(self, info: CallInfo, function: Any) -> Any:
        method = _encodable(info.full_name())  # the function was not loaded until now
        self.span.update_name(method)
        self.span.set_attribute("rpc.method", method)
        return function

    def reply_data(self, info: CallInfo) -> None:
        """The last hook before the reply leaves, so the span lies within its client's."""
        _end(self.span, info.error)


def _end(span: Any, error: BaseException | None) -> None:
    try:
        if error is not None and span.is_recording():
            kind = type(error)
            name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            span.set_attribute("error.type", name)
            span.set_status(trace.Status(trace.StatusCode.ERROR, _encodable(text_of(error))))
            span.record_exception(error)
    finally:
        span.end()
