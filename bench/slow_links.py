"""Links with delay, through a relay on loopback.

The relay holds whatever it is sent, so TCP's window is no limit and only the sender's own is. torch
opens connections that cannot be led through it, so the peer is a bare socket.
"""

import contextlib
import queue
import socket
import threading
import time

import numpy as np
from peer_scenarios import echo
from timing import free_ports, start

DELAYS = {"1 ms": 0.001, "20 ms": 0.02}  # in each direction
SIZE = 64 << 20


def _read(source, held, delay):
    with contextlib.suppress(ConnectionError):
        while data := source.recv(1 << 20):
            held.put((time.monotonic() + delay, data))
    held.put(None)


def _write(target, held):
    with contextlib.suppress(OSError):  # the far end has closed
        for due, data in iter(held.get, None):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def _forward(listener, port, delay):
    while True:
        near, far = listener.accept()[0], socket.socket()
        if far.connect_ex(("127.0.0.1", port)):
            near.close()
            continue
        for source, target in (near, far), (far, near):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            held = queue.SimpleQueue()
            threading.Thread(target=_read, args=(source, held, delay)).start()
            threading.Thread(target=_write, args=(target, held)).start()


def relay(listener, port, delay):
    """Start a process that passes the listener's connections on. Returns the listener's port."""
    with listener:
        start(_forward, listener, port, delay)
        return listener.getsockname()[1]


def _listener():
    return socket.create_server(("127.0.0.1", 0))


def last_byte(array):
    return int(array[-1])


def _answer(listener):
    channel, buffer = listener.accept()[0], memoryview(bytearray(SIZE))
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while size := int.from_bytes(channel.recv(8, socket.MSG_WAITALL)):
        channel.recv_into(buffer, size, socket.MSG_WAITALL)
        channel.sendall(buffer[size - 1 : size])


@contextlib.contextmanager
def _over_a_socket(delay, array):
    with _listener() as listener:
        start(_answer, listener)
        port = relay(_listener(), listener.getsockname()[1], delay)
    with socket.create_connection(("127.0.0.1", port)) as channel:
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def exchange(*parts):
            for part in parts:
                channel.sendall(part)
            return channel.recv(1)[0]

        small, large = (1).to_bytes(8) + b"\7", SIZE.to_bytes(8)
        yield lambda: exchange(small), lambda: exchange(large, array)


@contextlib.contextmanager
def _over_a_library(library, delay, array):
    listeners = _listener(), _listener()
    rendezvous, *ports = free_ports(3)
    options = [
        {
            "bind_address": "127.0.0.1",
            "port_range": f"{port}-{port}",
            "advertise_address": f"127.0.0.1:{relay(listener, port, delay)}",
        }
        for listener, port in zip(listeners, ports, strict=True)
    ]
    with library.group(2, options, rendezvous) as lib:
        call = lib.rpc.rpc_sync
        yield lambda: call("w1", echo, (7,)), lambda: call("w1", last_byte, (array,))


def delayed(library, clock):
    """With no library, it uses a bare socket."""
    figures, array = {}, np.ones(SIZE, np.uint8)
    for name, delay in DELAYS.items():
        link = _over_a_library(library, delay, array) if library else _over_a_socket(delay, array)
        with link as (small, large):
            figures[f"Small call, {name} each way"] = clock.median(small, 7, longer=0.2)
            figures[f"64 MB array, {name} each way"] = clock.median(large, 1)
    return figures
