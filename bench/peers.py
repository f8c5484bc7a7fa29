"""rpcfast and what people write instead of it, behind one interface.

Each contender is a context manager of a number of servers. It yields what it has of these:

    call(function, value)           run it on the first server
    each(function, value)           run it on every server at once
    items(function, value, ahead)   list what a generator yields on the first server
    awaited(function, value)        run an `async def` on the first server, for `await`
    map(function, values)           spread tasks over the servers
"""

import asyncio
import contextlib
import pickle
import socket
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import rpyc
import zmq
from timing import FORK, start

import rpcfast as rpc


@contextlib.contextmanager
def local_cluster(count, **options):
    with rpc.LocalCluster(count, rpc.Options(**options)) as workers:
        first = workers[0]
        yield SimpleNamespace(
            call=lambda function, value: rpc.rpc_sync(first, function, (value,)),
            awaited=lambda function, value: rpc.rpc_async(first, function, (value,)),
            each=lambda function, value: rpc.futures.wait_all(
                rpc.broadcast(workers, function, (value,))
            ),
            items=lambda function, value, ahead: list(
                rpc.stream(first, function, (value,), ahead=ahead)
            ),
        )


def zeromq_alone(count):
    return local_cluster(count, shared_memory_bytes=0)


def encrypted_tcp(count):
    return local_cluster(count, transport="tcp")


@contextlib.contextmanager
def executor(count):
    with rpc.Executor(count) as pool:
        yield pool


@contextlib.contextmanager
def process_pool(count):
    with ProcessPoolExecutor(count, FORK) as pool:
        yield SimpleNamespace(
            call=lambda function, value: pool.submit(function, value).result(),
            each=lambda function, value: list(pool.map(function, [value] * count)),
            map=pool.map,
        )


def _serve(send, receive):
    """The loop that people write by hand. It has no timeouts, errors or threads."""
    while True:
        function, value, streamed = receive()
        if streamed:
            for item in function(value):
                send(item)
            send(None)
        else:
            send(function(value))


def _client(channels):
    send_first, receive_first = channels[0]

    def call(function, value):
        send_first((function, value, False))
        return receive_first()

    def each(function, value):
        for send, _ in channels:
            send((function, value, False))
        return [receive() for _, receive in channels]

    def items(function, value, ahead):  # the channel's buffer decides how far ahead it runs
        send_first((function, value, True))
        return list(iter(receive_first, None))

    return SimpleNamespace(call=call, each=each, items=items)


@contextlib.contextmanager
def pipe(count):
    pairs = [FORK.Pipe() for _ in range(count)]
    for _, far in pairs:
        start(_serve, far.send, far.recv)
    yield _client([(near.send, near.recv) for near, _ in pairs])


def _pickled(end):
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # One small message is in flight at a time.
    return lambda value: end.sendall(pickle.dumps(value)), lambda: pickle.loads(end.recv(65536))


@contextlib.contextmanager
def bare_socket(count):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        start(_serve, *_pickled(listener.accept()[0]))
    yield _client([_pickled(near)])


async def _serve_streams(end):
    reader, writer = await asyncio.open_connection(sock=end)
    while request := await reader.read(65536):  # one small message is in flight at a time
        function, value = pickle.loads(request)
        writer.write(pickle.dumps(await function(value)))


@contextlib.contextmanager
def asyncio_streams(count):
    assert count == 1
    near, far = socket.socketpair()
    start(lambda: asyncio.run(_serve_streams(far)))
    opened = []

    async def awaited(function, value):
        if not opened:
            opened.extend(await asyncio.open_connection(sock=near))
        reader, writer = opened
        writer.write(pickle.dumps((function, value)))
        return pickle.loads(await reader.read(65536))

    yield SimpleNamespace(awaited=awaited)


def _serve_pyzmq(endpoint):
    channel = zmq.Context().socket(zmq.PAIR)
    channel.connect(endpoint)
    _serve(channel.send_pyobj, channel.recv_pyobj)


@contextlib.contextmanager
def pyzmq(count):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        endpoints = [f"ipc://{folder}/{index}" for index in range(count)]
        for endpoint in endpoints:
            start(_serve_pyzmq, endpoint)
        context = stack.enter_context(zmq.Context())
        sockets = [stack.enter_context(context.socket(zmq.PAIR)) for _ in endpoints]
        for channel, endpoint in zip(sockets, endpoints, strict=True):
            channel.bind(endpoint)
        yield _client([(channel.send_pyobj, channel.recv_pyobj) for channel in sockets])


class _PickledCalls(rpyc.Service):
    """RPyC would pass arrays and objects by reference, at a round trip for each use."""

    def exposed_run(self, request):
        function, value = pickle.loads(request)
        return pickle.dumps(function(value), pickle.HIGHEST_PROTOCOL)


@contextlib.contextmanager
def rpyc_service(count):
    assert count == 1
    server = rpyc.OneShotServer(_PickledCalls, hostname="127.0.0.1", port=0)
    server.listener.listen()
    start(server.start)
    run = rpyc.connect("127.0.0.1", server.port).root.run

    def call(function, value):
        return pickle.loads(run(pickle.dumps((function, value), pickle.HIGHEST_PROTOCOL)))

    yield SimpleNamespace(call=call)
