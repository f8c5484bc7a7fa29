import asyncio
import json
import marshal
from typing import NamedTuple

import pytest
from support import eventually

import rpcfast as rpc

pytest.importorskip("opentelemetry.sdk")

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from rpcfast import otel
from rpcfast._worker import lifecycle

exporter = InMemorySpanExporter()
tracer = trace.get_tracer("test")


class Span(NamedTuple):
    label: str
    id: int
    parent: int | None
    attributes: dict
    is_error: bool
    events: list
    start: int
    end: int


def start_tracing():
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    otel.install()
    otel.install()


@pytest.fixture(scope="module", autouse=True)
def _tracing(workers):
    with pytest.MonkeyPatch.context() as patch:  # later groups of this process are not traced
        for hooks in "start_hooks", "_private_start_hooks":
            patch.setattr(lifecycle, hooks, list(getattr(lifecycle, hooks)))
        for rank in range(3):
            rpc.rpc_sync(rank, start_tracing)
        yield


def finished(trace_id):
    return [
        Span(
            f"{span.kind.name} {span.name.removeprefix(__name__ + '.')}",
            span.context.span_id,
            span.parent and span.parent.span_id,
            dict(span.attributes),
            not span.status.is_ok,
            [event.name for event in span.events],
            span.start_time,
            span.end_time,
        )
        for span in exporter.get_finished_spans()
        if span.context.trace_id == trace_id
    ]


def traced(work, count):
    """The spans that `work` causes on all workers, by label, once there are `count` of them."""
    with tracer.start_as_current_span("root") as root:
        work()

    def gathered():
        args = (root.get_span_context().trace_id,)
        spans = [span for rank in range(3) for span in rpc.rpc_sync(rank, finished, args)]
        return len(spans) > count and spans

    spans = eventually(gathered)
    assert len(spans) == count + 1
    return {span.label: span for span in spans}


def ancestry(spans, label):
    by_id = {span.id: span for span in spans.values()}
    path = [spans[label]]
    while path[0].parent:
        path.insert(0, by_id[path[0].parent])
    return [span.label for span in path[1:-1]]


def leaf():
    with tracer.start_as_current_span("work"):
        pass


def nested():
    rpc.rpc_sync(2, leaf)


async def awaiting():
    await asyncio.sleep(0)
    await rpc.rpc_async(2, leaf)


@rpc.functions.async_execution
def deferred():
    return rpc.futures.fork(int).then_async(lambda _: rpc.rpc_async(2, leaf))


@pytest.mark.parametrize("handler", [nested, awaiting, deferred])
def test_the_context_follows_a_call(handler):
    spans, name = traced(lambda: rpc.rpc_sync(1, handler), 5), handler.__name__
    path = [f"CLIENT {name}", f"SERVER {name}", "CLIENT leaf", "SERVER leaf"]
    assert ancestry(spans, "INTERNAL work") == path
    ends = [spans[label].end for label in path]
    assert ends == sorted(ends, reverse=True)
    for label in path[:2]:
        method = f"{__name__}.{name}"
        expected = {"rpc.system.name": "rpcfast", "rpc.method": method, "server.address": "worker1"}
        assert expected.items() <= spans[label].attributes.items()
        assert not spans[label].is_error


def steps():
    yield from range(40)  # more than it may be ahead, so that it is resumed
    nested()


async def async_steps():
    for number in range(40):
        yield number
    await awaiting()


@pytest.mark.parametrize("generator", [steps, async_steps])
def test_the_context_follows_a_stream(generator):
    spans, name = traced(lambda: list(rpc.stream(1, generator)), 5), generator.__name__
    assert ancestry(spans, "CLIENT leaf") == [f"CLIENT {name}", f"SERVER {name}"]
    assert spans[f"SERVER {name}"].end >= spans["CLIENT leaf"].end


def test_a_stream_that_its_reader_closes_is_no_error():
    def read_one():
        with rpc.stream(1, steps) as items:
            next(items)

    assert not any(span.is_error for span in traced(read_one, 2).values())


@rpc.functions.batched(1, 1)
def batch(items):
    leaf()
    return items


def test_a_batch_and_a_broadcast():
    spans = traced(lambda: rpc.broadcast([1], batch, (0,))[0].wait(), 3)
    assert ancestry(spans, "INTERNAL work") == ["CLIENT batch", "SERVER batch"]


def test_functions_of_one_name_are_told_apart_by_their_modules():
    spans = traced(lambda: [rpc.rpc_sync(1, each.dumps, (0,)) for each in (json, marshal)], 4)
    for name in "json.dumps", "marshal.dumps":
        assert ancestry(spans, f"SERVER {name}") == [f"CLIENT {name}"]


def test_both_sides_record_an_error():
    spans = traced(lambda: rpc.rpc_async(1, int, ("x",)).exception(), 2)
    for span in spans["CLIENT int"], spans["SERVER int"]:
        assert span.is_error and span.events == ["exception"]
        assert span.attributes["error.type"] == "ValueError"


def test_a_call_that_cannot_be_sent_ends_its_span():
    def send():
        with pytest.raises(TypeError, match="pickle"):
            rpc.rpc_sync(1, id, ((each for each in ()),))

    assert traced(send, 1)["CLIENT id"].attributes["error.type"] == "TypeError"


def test_a_method_is_named_and_fetching_a_value_makes_no_span():
    items = rpc.remote(1, list)
    spans = traced(lambda: (items.rpc_sync().append(1), items.to_here()), 2)
    assert ancestry(spans, "SERVER append") == ["CLIENT append"]


def test_a_span_follows_into_an_executors_task():
    with rpc.Executor([1]) as pool:
        spans = traced(lambda: pool.submit(leaf).result(), 3)
    assert ancestry(spans, "INTERNAL work") == ["CLIENT leaf", "SERVER leaf"]
