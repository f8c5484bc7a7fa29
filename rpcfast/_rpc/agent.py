"""One worker's call machinery, and its directory of peers. This is what plugins are given.

Any thread may read the directory. Only the control thread adds and loses peers.
"""

import numbers
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rpcfast._config.options import Options
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.callee import Callee, Demultiplexer
from rpcfast._rpc.caller import Caller
from rpcfast._rpc.caller import current_agent as current_agent
from rpcfast._rpc.caller import set_current_agent as set_current_agent
from rpcfast._rpc.exchange import Exchanges
from rpcfast._rpc.packing import Packer, Payload
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import CallInfo, Plugin
from rpcfast._runtime.future import Future
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.link import Link
from rpcfast._transport.loop import Loop
from rpcfast.errors import RpcError

if TYPE_CHECKING:
    from rpcfast._rpc.coroutines import CoroutineRunner

Reducer = Callable[[Any, Payload], Any]
ReducerFinder = Callable[[type], Reducer | None]

# The keys of all plugins, in the order in which their interceptors join a request.
PROFILE, AUTOGRAD, RREF, GROUP, GATHER, SERVICES, _CODE = range(1, 8)
LOG_SENDER, LOG_RECEIVER, OTEL, SHARE, TASKS = range(8, 13)


class Agent:
    own: Peer  # set once the group has let this worker in

    def __init__(self, loop: Loop, control: ControlThread, options: Options) -> None:
        self.loop, self.control, self.device_maps = loop, control, options.device_maps
        self.plugins: dict[int, Plugin] = {}
        self.reducer_finders: list[ReducerFinder] = [_find_array_reducer]
        self.peers: dict[int, Peer] = {}  # by uid, those lost lately too
        self._forgotten: dict[str | int, WorkerInfo] = {}  # by name and rank, as in `directory`
        # What the links of those had counted, so that a worker's totals never fall.
        self.forgotten_totals = {"sent_bytes": 0, "received_bytes": 0, "reconnections": 0}
        self.directory: dict[str | int, Peer] = {}  # the latest holder of each name and rank
        packer = self.packer = Packer(self.plugins, self._find_reducer, options.max_message_bytes)
        self._exchanges = packer.exchanges = Exchanges(self, self._tell_about_code)
        for name, pairs in options.device_maps.items():
            if any((ours == "cpu") != (theirs == "cpu") for ours, theirs in pairs.items()):
                packer.host_mapped_callees.add(name)
        self.caller = Caller(loop, packer, control, options.max_pending_bytes, options.rpc_timeout)
        self.callee = Callee(loop, packer, control, self._run_coroutine, self._cancel_coroutine)
        self._coroutines: CoroutineRunner | None = None
        self._lock = threading.Lock()  # for making that, and for adding plugins

    def add_plugin(self, plugin: Plugin) -> None:
        with self._lock:
            self.plugins[plugin.key] = plugin  # other threads may be looking up the rest
            self.callee.plugins = tuple(self.plugins[key] for key in sorted(self.plugins))
        if plugin.follows is not None:
            self.caller.add_follower(plugin)

    def find(self, to: object) -> Peer:
        """The peer for a name, a rank or a WorkerInfo. It may be lost."""
        if type(to) is str and (peer := self.directory.get(to)):
            return peer
        key = to.name if isinstance(to, WorkerInfo) else to
        if (type(key) is str or type(key) is int) and (peer := self.directory.get(key)):
            return peer
        if not isinstance(key, str | numbers.Integral) or isinstance(key, bool):
            raise ValueError(f"A worker is given by its name, rank or WorkerInfo, not by {to!r}")
        key = key if isinstance(key, str) else int(key)
        self._catch_up()
        peer = self.directory.get(key)
        if peer is None and (former := self._forgotten.get(key)):
            return self.peer_or_lost(0, former.name, former.id)
        if peer is None:
            names = sorted(each.name for each in self.live_peers())
            shown = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            raise RpcError(f"Unknown worker {key!r}. The group has: {shown}.")
        return peer

    def peer_or_lost(self, uid: int, name: str, rank: int) -> Peer:
        """A message can name a worker that was lost long ago, or before this one joined."""
        if uid not in self.peers:
            self._catch_up()
        if peer := self.peers.get(uid):
            return peer
        lost = Peer(None, uid, WorkerInfo(name, rank), None)
        lost.mark_lost("it was lost long ago, or before this worker joined")
        return lost

    def _catch_up(self) -> None:
        """On a client, news of a newcomer may still be in the control thread's queue."""
        if self.own.is_client and threading.get_ident() != self.control.ident:
            self.control.ask(lambda: None)

    def live_peers(self, clients: bool = False) -> list[Peer]:
        """All members by rank, with this worker if it is one. With `clients`, those follow."""
        live = [peer for peer in list(self.peers.values()) if peer.lost_because is None]
        if not clients:
            live = [peer for peer in live if not peer.is_client]
        return sorted(live, key=lambda peer: peer.rank)

    def add_peer(self, link: Link, info: WorkerInfo, definitions: set[int] | None) -> Peer:
        peer = Peer(link, link.uid, info, definitions)
        link.inbox = Demultiplexer(peer, self.caller, self.callee, self._notice)
        self.peers[peer.uid] = self.directory[info.name] = self.directory[info.id] = peer
        self._exchanges.add_peer(peer)
        return peer

    def lose_peer(self, peer: Peer, reason: str, by_us: bool) -> None:
        peer.mark_lost(reason, by_us)
        self.caller.fail_calls_to(peer)
        self.callee.peer_lost(peer)
        self._exchanges.peer_lost(peer)
        for plugin in self.callee.plugins:
            plugin.peer_lost(peer)

    def forget_peer(self, uid: int) -> None:
        """Keep only the name and the rank of a lost peer, so that a call to it still says so."""
        peer = self.peers.pop(uid)
        for counter in self.forgotten_totals:
            self.forgotten_totals[counter] += getattr(peer.link, counter)
        for key in peer.name, peer.rank:
            if self.directory.get(key) is peer:
                if not peer.is_client:  # its name is never used again
                    self._forgotten[key] = peer.info
                del self.directory[key]

    def is_idle(self) -> bool:
        # Calls are looked at on both sides of callbacks, since each can turn into the other.
        return not (self._has_calls() or self.loop.busy() or self._has_calls())

    def _has_calls(self) -> bool:
        return any(peer.awaited or peer.busy for peer in self.live_peers(clients=True))

    def runs_this_thread(self) -> bool:
        """Whether this is a thread for handlers and callbacks."""
        coroutines = self._coroutines
        return self.loop.is_own_thread() or bool(coroutines and coroutines.is_current())

    def close(self, patience: float) -> None:
        """Fail all calls. The control thread must have stopped."""
        for peer in self.live_peers(clients=True):
            peer.mark_lost("this worker has shut down", by_us=True)
            self.caller.fail_calls_to(peer)
            self.callee.peer_lost(peer)
        for plugin in self.callee.plugins:
            plugin.close()
        self._exchanges.close()
        if self._coroutines:
            self._coroutines.close(patience)

    def detach(self) -> None:
        """In a forked child: the replies that the parent awaits will never come here."""
        for peer in self.live_peers(clients=True):
            peer.mark_lost("this process is a fork, and the link is its parent's", by_us=True)
        self.caller.orphan_calls()

    def _notice(self, peer: Peer, key: int, data: Any) -> None:
        if peer.lost_because is not None:
            return
        if key != _CODE:
            self.plugins[key].notice(peer, data)
        else:
            self._exchanges.notice(peer, data)

    def _tell_about_code(self, peer: Peer, data: int | None) -> None:
        self.caller.notify(peer, _CODE, data)

    def _find_reducer(self, cls: type) -> Reducer | None:
        return next(filter(None, (find(cls) for find in self.reducer_finders)), None)

    def _run_coroutine(self, coroutine: Any) -> Future[Any]:
        if self._coroutines is None:
            from rpcfast._rpc.coroutines import CoroutineRunner  # asyncio is slow to import

            with self._lock:
                if self._coroutines is None:
                    runner = CoroutineRunner(self.callee)
                    self.caller.runs_handlers_loop = runner.is_current
                    self._coroutines = runner
        return self._coroutines.run(coroutine)

    def _cancel_coroutine(self, call: CallInfo) -> None:
        assert self._coroutines is not None
        self._coroutines.cancel(call)


def _find_array_reducer(cls: type) -> Reducer | None:
    if not any((base.__module__, base.__name__) == ("numpy", "ndarray") for base in cls.__mro__):
        return None
    from rpcfast._serialize.arrays import reduce_array

    return reduce_array
