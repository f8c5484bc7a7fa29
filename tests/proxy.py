"""A TCP relay on loopback whose connections can be cut, stalled and tampered with."""

import contextlib
import socket
import struct
import threading


class Connection:
    def __init__(self, near, far):
        self.ends = near, far
        self.forwarded = 0  # bytes toward the target
        self.is_stalled = False  # it stays open, and swallows everything

    def cut(self):
        """Reset it, with whatever is on its way."""
        for end in self.ends:
            with contextlib.suppress(OSError):  # the other side was first
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """`edit(connection, data)` gives the bytes to pass on to the target. Once the target refuses a
    connection, so does the relay, as a network would."""

    def __init__(self, target_port, address=("127.0.0.1", 0)):
        self._target = "127.0.0.1", target_port
        self._listener = socket.create_server(address)
        self.port = self._listener.getsockname()[1]
        self.connections = []
        self.edit = lambda connection, data: data
        self._is_down = self._was_reached = False
        self._threads = []
        self._start(self._accept)

    def _start(self, function, *args):
        self._threads.append(threading.Thread(target=function, args=args, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):  # the listener was shut
            while True:
                near, far = self._listener.accept()[0], socket.socket()
                connection = Connection(near, far)
                self.connections.append(connection)
                connection.is_stalled = self._is_down
                for end in near, far:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if not far.connect_ex(self._target):
                    self._was_reached = True
                    self._start(self._pump, connection, near, far, True)
                    self._start(self._pump, connection, far, near, False)
                    continue
                connection.cut()
                if self._was_reached:
                    self._listener.shutdown(socket.SHUT_RDWR)

    def _pump(self, connection, source, target, is_forward):
        with contextlib.suppress(OSError):  # cut
            while data := source.recv(1 << 18):
                if is_forward:
                    data = self.edit(connection, data)
                    connection.forwarded += len(data)
                if not connection.is_stalled:
                    target.sendall(data)
        connection.cut()

    def busiest(self):
        return max(self.connections, key=lambda each: each.forwarded)

    def cut(self):
        for connection in self.connections[:]:
            connection.cut()

    @contextlib.contextmanager
    def outage(self):
        """Nothing passes meanwhile, and afterwards the connections of that time are reset."""
        self._is_down = True
        for connection in self.connections[:]:
            connection.is_stalled = True
        yield
        self._is_down = False
        self.cut()

    def close(self):
        with contextlib.suppress(OSError):  # the target has gone
            self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in self._listener, *(end for each in self.connections for end in each.ends):
            end.close()
