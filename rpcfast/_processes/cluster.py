"""Cluster: a LocalCluster on other hosts, started through ssh, srun or any such command."""

import contextlib
import errno
import logging
import math
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from rpcfast._cluster.rendezvous_location import host_and_port, own_addresses
from rpcfast._config.options import Options, split_address
from rpcfast._processes import spawn, thread_limits, tuning
from rpcfast._processes.child import Process
from rpcfast._processes.host_protocol import Start
from rpcfast._processes.hosts import Hosts, read_hosts, slurm_allocation
from rpcfast._processes.launcher import Launcher, command_for
from rpcfast._processes.local_cluster import LocalCluster
from rpcfast._processes.supervised import Placement
from rpcfast._processes.supervisor import Supervisor
from rpcfast._transport import addresses
from rpcfast._transport.descriptor_limit import reserve_descriptors
from rpcfast.errors import StartupError, StartupTimeout

log = logging.getLogger("rpcfast")


class _ThisPython(str):
    def __repr__(self) -> str:
        return "sys.executable"  # in signatures, such as those of the manual


_PYTHON = _ThisPython(sys.executable)


class Cluster(LocalCluster):
    """A `LocalCluster` on other machines, which need only the same Python and rpcfast.

    `hosts` maps each host to its count of workers. A list means one for each core, a path is an
    MPI-style hostfile, and None means the nodes of the current Slurm allocation.

    `launcher` is the words that run a command on a host, in which `{host}` is replaced. The
    default is `srun` inside an allocation, and `ssh` otherwise. `python` is the interpreter there.
    """

    __module__ = "rpcfast"

    def __init__(
        self,
        hosts: Hosts = None,
        options: Options | None = None,
        *,
        restarts: int = 0,
        launcher: Sequence[str] | None = None,
        python: str | os.PathLike[str] = _PYTHON,
    ) -> None:
        super().__init__(0, options, restarts=restarts)
        self._counts = read_hosts(hosts)
        if isinstance(launcher, str | bytes):
            raise TypeError(
                f"launcher must be a list, such as ['ssh', '{{host}}'], not {launcher!r}"
            )
        words = None if launcher is None else [os.fsdecode(word) for word in launcher]
        allocation = slurm_allocation() if words is None else {}
        self._commands = {
            host: command_for(host, words, os.fsdecode(python), allocation) for host in self._counts
        }

    def _place(self) -> Placement:
        return _OtherHosts(self._counts, self._commands)


class _OtherHosts:
    def __init__(self, counts: dict[str, int | None], commands: dict[str, list[str]]) -> None:
        self._wanted, self._commands = counts, commands
        self._launchers: list[Launcher] = []
        self._counts: dict[Launcher, int] = {}  # at the start
        self._places: list[tuple[Launcher, int]] = []  # each worker's host and index, by rank - 1
        self._first: list[Process] = []

    @contextlib.contextmanager
    def open(self, supervisor: Supervisor, options: Options) -> Iterator[int]:
        self._options, self._began = options, time.monotonic()
        self._report_at = self._began + tuning.START_REPORT_SECONDS
        reserve_descriptors(len(self._commands))
        self._launchers = [Launcher(supervisor, *each) for each in self._commands.items()]
        self._wait_for(lambda launcher: launcher.cores > 0, "to start")
        address, port = self._find_route()
        if options.init_method == "env://":
            options.init_method = addresses.tcp_endpoint(address, port)
        for launcher in self._launchers:
            launcher.watch(address, port, max(options.heartbeat_timeout, tuning.HOST_SECONDS))
            wanted = self._wanted[launcher.name]
            count = self._counts[launcher] = launcher.cores if wanted is None else wanted
            self._places += [(launcher, index) for index in range(count)]
        yield len(self._places)
        while not all(each.pid or each.exited.is_set() for each in self._first):
            time.sleep(tuning.POLL_SECONDS / 10)

    def note_wait(self) -> None:
        self._report(f"{len(self._places)} workers to join")

    def _report(self, awaited: str) -> None:
        if (now := time.monotonic()) > self._report_at:
            self._report_at = now + tuning.START_REPORT_SECONDS
            log.warning("The Cluster has waited %.0f s for %s.", now - self._began, awaited)

    def _wait_for(self, is_done: Callable[[Launcher], bool], what: str) -> None:
        """Without `init_timeout` there is no limit: a scheduler may keep a launcher waiting."""
        limit = self._options.init_timeout or math.inf
        while late := [each.name for each in self._launchers if not is_done(each)]:
            if failed := [each for each in self._launchers if each.failure]:
                raise self._failure(failed[0])
            names = ", ".join(map(repr, late[:8])) + ", ..." * (len(late) > 8)
            awaited = f"{names} {what} ({len(late)} of {len(self._launchers)} hosts)"
            if time.monotonic() > self._began + limit:
                raise StartupTimeout(
                    f"The Cluster gave up after {limit:g} s of waiting for {awaited}."
                )
            self._report(awaited)
            time.sleep(tuning.POLL_SECONDS / 5)

    def _failure(self, launcher: Launcher) -> StartupError:
        lines = [f"Cannot start workers on {launcher.name!r}: {launcher.failure}."]
        lines += [f"    {line}" for line in launcher.last_words.copy()]
        lines += [
            "The host must be reached without a password, and have this version of rpcfast in the "
            f"Python that python= names. The command was: {' '.join(self._commands[launcher.name])}"
        ]
        return StartupError("\n".join(lines))

    def _find_route(self) -> tuple[str, int]:
        """An address and a port of this host to which all the others can connect."""
        candidates, listener = _offer(self._options)
        token = os.urandom(8).hex()

        def has_probed(launcher: Launcher) -> bool:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                while True:
                    with listener.accept()[0] as connection:
                        connection.sendall(token.encode())
            return launcher.probed is not None

        with listener:
            listener.setblocking(False)
            port = listener.getsockname()[1]
            for launcher in self._launchers:
                launcher.send("probe", candidates, port, token)
            self._wait_for(has_probed, "to connect back")
        errors = {each.name: each.probed or [] for each in self._launchers}
        for at, address in enumerate(candidates):
            if not any(found[at] for found in errors.values()):
                return address, port
        blamed = [name for name, found in errors.items() if all(found)] or list(errors)
        lines = [f"There is no route back to this host, on port {port}, that all hosts have."]
        for name in blamed[:8]:
            tried = zip(candidates, errors[name], strict=True)
            lines += [
                f"    from {name!r} to {address}: {error or 'works'}" for address, error in tried
            ]
        lines += [
            "Set advertise_address to an address that they reach, or port_range to open ports."
        ]
        raise StartupError("\n".join(lines))

    def start(self, rank: int, on_exit: Callable[[Process], None]) -> Process:
        while len(self._places) < rank:  # `add` keeps the hosts' shares
            placed = Counter(launcher for launcher, _ in self._places)
            launcher = min(
                self._launchers,
                key=lambda each: (
                    bool(each.failure),
                    (placed[each] + 1) / (self._counts[each] or 1),
                ),
            )
            self._places.append((launcher, placed[launcher]))
        launcher, index = self._places[rank - 1]
        initial = sum(self._counts.values())
        start = Start(
            rank,
            index,
            neighbours=max(index + 1, self._counts[launcher]),
            world_size=initial + 1,
            options=self._options,
            parent=spawn.Parent.capture()._replace(script=None, shares_disk=False),
            folder=os.getcwd(),
            variables=thread_limits.chosen_limits(),
        )
        process = launcher.start(start, on_exit)
        if len(self._first) < initial:
            self._first.append(process)
        return process

    def close(self) -> None:
        deadline = time.monotonic() + tuning.HOST_CLOSE_SECONDS
        for launcher in self._launchers:
            launcher.close()
        for launcher in self._launchers:
            if child := launcher.child:
                child.exited.wait(max(0, deadline - time.monotonic()))


def _offer(options: Options) -> tuple[list[str], socket.socket]:
    """This host's addresses, best first, and a socket that listens on the group's port for now."""
    first, last = options.port_range or (0, 0)
    try:
        bind = addresses.resolve_own(options.bind_address or addresses.ANYWHERE)
        bind = "" if bind in addresses.WILDCARDS else bind
        if options.init_method.startswith("tcp:"):
            host, first = host_and_port(options.init_method)
            last = first
            bind = addresses.resolve(host) if addresses.means_loopback(host) else bind
        elif options.advertise_address:
            host = addresses.resolve_own(split_address(options.advertise_address)[0])
        else:
            host = bind
        candidates = [host] if host else ["127.0.0.1", *own_addresses()]
        both = not bind and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in bind else socket.AF_INET
        for port in range(first, last + 1):
            try:
                server = socket.create_server((bind, port), family=family, dualstack_ipv6=both)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or port == last:
                    raise
            else:
                return candidates, server
    except OSError as error:
        raise StartupError(
            f"Cannot open a port for the Cluster on this host: {error}. Check init_method, "
            "bind_address, advertise_address and port_range."
        ) from None
    raise AssertionError("a range of ports is never empty")
