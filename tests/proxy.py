"""A TCP proxy on loopback whose connections can be cut."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, target_port):
        self._target = "127.0.0.1", target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._pairs = []
        self._threads = []
        self._start(self._accept)

    def _start(self, function, *args):
        self._threads.append(threading.Thread(target=function, args=args, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):  # the listener was shut
            while True:
                near, far = self._listener.accept()[0], socket.socket()
                self._pairs.append((near, far))
                for end in near, far:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if far.connect_ex(self._target):
                    _shut(near)
                else:
                    self._start(_pump, near, far)
                    self._start(_pump, far, near)

    def cut(self, chance):
        """Cut one connection, with whatever is on its way."""
        _shut(*chance.choice(self._pairs))

    def close(self):
        _shut(self._listener)
        self._threads[0].join()
        ends = [end for pair in self._pairs for end in pair]
        _shut(*ends)
        for thread in self._threads:
            thread.join()
        for end in self._listener, *ends:
            end.close()


def _shut(*ends):
    for end in ends:
        with contextlib.suppress(OSError):  # the other side was first
            end.shutdown(socket.SHUT_RDWR)


def _pump(source, target):
    with contextlib.suppress(OSError):  # cut
        while data := source.recv(1 << 18):
            target.sendall(data)
    _shut(source, target)
