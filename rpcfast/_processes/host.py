"""The program that a Cluster's launcher runs on each host: supervises the workers there.

The main thread takes the driver's orders, and another checks that the driver's host can still be
reached. Only the supervisor's thread writes to the driver, since a write can block for good.
"""

import base64
import contextlib
import os
import pickle
import socket
import sys
import time
from concurrent import futures
from functools import partial
from typing import NoReturn

from rpcfast._config.options import Options
from rpcfast._processes import host_protocol, serving, spawn, thread_limits, tuning
from rpcfast._processes.child import Child
from rpcfast._processes.output import Lines
from rpcfast._processes.supervisor import Supervisor
from rpcfast._runtime.cgroup import usable_cores
from rpcfast._runtime.threads import OwnThread
from rpcfast._transport import addresses
from rpcfast._transport.descriptor_limit import reserve_descriptors

_PIECE_BYTES = 1 << 15  # of output in one message


class _Host:
    def __init__(self) -> None:
        self._supervisor = Supervisor()
        self._children: dict[int, Child] = {}  # by the driver's number for each

    def serve(self) -> NoReturn:
        self._say("hello", host_protocol.versions(), usable_cores())
        with contextlib.suppress(OSError):  # as good as the end of the input
            for line in sys.stdin.buffer:
                kind, *details = host_protocol.decode(line.removeprefix(host_protocol.TO_HOST))
                getattr(self, f"_on_{kind}")(*details)
        self._end(tuning.ORPHAN_SECONDS)

    def _say(self, *message: object) -> None:
        self._supervisor.after(0, _write, *message)

    def _on_probe(self, candidates: list[str], port: int, token: str) -> None:
        pool = futures.ThreadPoolExecutor(len(candidates))
        settings = port, tuning.PROBE_SECONDS, token.encode()
        tries = [pool.submit(_connect, each, *settings) for each in candidates]
        for done in futures.as_completed(tries):
            if done.result() is None:  # those that work answer at about the same time
                futures.wait(tries, tuning.FURTHER_PROBES_SECONDS)
                break
        errors = [each.result() if each.done() else TimeoutError("timed out") for each in tries]
        pool.shutdown(wait=False)
        self._say(
            "probed", ["" if error is None else error.strerror or str(error) for error in errors]
        )

    def _on_watch(self, address: str, port: int, seconds: float) -> None:
        OwnThread("rpcfast-driver", self._watch, address, port, seconds).start()

    def _watch(self, address: str, port: int, seconds: float) -> None:
        """A cut cable does not end our input, and a worker that holds the GIL never notices it.

        The driver's kernel answers for it, also while it computes or has closed the port. Should
        that host have restarted, our `alive` makes the launcher's connection fail.
        """
        pause, failures = seconds / host_protocol.BEATS, 0
        while failures < host_protocol.BEATS:
            self._say("alive")
            next_at = time.monotonic() + pause
            error = _connect(address, port, pause)
            answered = error is None or isinstance(error, ConnectionRefusedError)
            failures = 0 if answered else failures + 1
            time.sleep(max(0, next_at - time.monotonic()))
        self._end(tuning.ORPHAN_SECONDS)

    def _on_start(self, number: int, data: str) -> None:
        start: host_protocol.Start = pickle.loads(base64.b64decode(data))
        with contextlib.suppress(OSError):  # this host does not share the driver's folder
            os.chdir(start.folder)
        os.environ.update(start.variables)
        reserve_descriptors(start.neighbours)
        child = self._children[number] = spawn.python_child(
            serving.serve,
            (start.rank, _localize(start.options), start.world_size),
            rank=start.rank,
            index=start.index,
            on_exit=partial(self._exited, number),
            parent=start.parent,
            env=thread_limits.environment_for(start.neighbours),
            stdout=Lines(partial(_write_output, number, "stdout")),
            stderr=Lines(partial(_write_output, number, "stderr")),
            on_report=lambda *_: _write("stopped", number),
        )
        try:
            self._supervisor.start(child)
        except OSError as error:
            del self._children[number]
            text = f"Cannot start a worker: {error}\n"
            self._supervisor.after(0, _write_output, number, "stderr", [text.encode()])
            self._say("exited", number, 1)
        else:
            self._say("started", number, child.pid)

    def _exited(self, number: int, child: Child) -> None:
        del self._children[number]
        _write("exited", number, child.status)

    def _on_signal(self, number: int, signal: int) -> None:
        if child := self._children.get(number):
            child.send_signal(signal)

    def _on_close(self) -> None:
        self._end(0)

    def _end(self, patience: float) -> NoReturn:
        deadline = time.monotonic() + patience
        for child in list(self._children.values()):
            child.exited.wait(max(0, deadline - time.monotonic()))
        closing = OwnThread("rpcfast-closing", self._supervisor.close)
        closing.start()
        closing.join(tuning.HOST_CLOSE_SECONDS)
        os._exit(0)  # other threads may be stuck in a read or a write


def _write(*message: object) -> None:
    with contextlib.suppress(OSError):  # the driver has gone, and our input ends too
        sys.stdout.buffer.write(host_protocol.encode(host_protocol.TO_DRIVER, *message))
        sys.stdout.buffer.flush()


def _write_output(number: int, stream: str, lines: list[bytes]) -> None:
    data = b"".join(lines)
    for at in range(0, len(data), _PIECE_BYTES):
        piece = data[at : at + _PIECE_BYTES]
        _write("output", number, stream, base64.b64encode(piece).decode())


def _connect(address: str, port: int, seconds: float, token: bytes = b"") -> OSError | None:
    """With a token, the other end must send it: 127.0.0.1, say, may lead to someone else here."""
    try:
        with socket.create_connection((address, port), seconds) as connection:
            if token and connection.recv(len(token)) != token:
                return OSError("another program answers there")
    except OSError as error:
        return error
    return None


def _localize(options: Options) -> Options:
    """The driver's own addresses mean nothing here, though the name of an interface does."""
    here = Options()  # from this host's variables, unless the launcher has copied the driver's
    options.bind_address = next(filter(_can_bind, [here.bind_address, options.bind_address]), None)
    copied = here.advertise_address == options.advertise_address
    options.advertise_address = None if copied else here.advertise_address
    return options


def _can_bind(name: str | None) -> bool:
    try:
        return name in addresses.WILDCARDS or bool(
            name and addresses.is_local(addresses.resolve_own(name))
        )
    except OSError:
        return False


if __name__ == "__main__":
    _Host().serve()
