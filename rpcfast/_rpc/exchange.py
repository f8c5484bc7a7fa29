"""Delivers code to each peer ahead of the messages that use it, and takes back what is unused.

A *delivery* is a message of its own, so it is part of the link's order and not of a call's fate. It
brings versions, the sets of them that calls use, and the catalog of the user's modules. It also
lists what the sender has dropped. A message that arrived earlier may still name that, so it is kept
with the *epoch* that such messages hold, and goes when the last of them has been loaded.

Any thread may deliver. Deliveries are applied on the pool, one at a time for each peer.
"""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from rpcfast._code import (
    bindings,
    gathering,
    generators,
    importer,
    mirror,
    namespaces,
    overlap,
    peers,
    references,
    sentinels,
    sources,
    tuning,
)
from rpcfast._code.importer import Found, Supplier
from rpcfast._code.mirror import Copy
from rpcfast._code.references import Hold, Receivers, Uses
from rpcfast._code.sources import Catalog
from rpcfast._code.versions import HEADER, Content, Offer, Root, Version, origin_of, own_origin
from rpcfast._rpc.call import wait_or_give_up
from rpcfast._rpc.peer import Epoch, ExchangeState, Peer
from rpcfast._rpc.plugins import call_being_served
from rpcfast._runtime.future import try_set_result
from rpcfast.errors import MessageTooLarge, RpcError

log = logging.getLogger("rpcfast")
_SEND_AGAIN = None  # a notice; any other is a digest that the peer has, or its negative
_all: "weakref.WeakSet[Exchanges]" = weakref.WeakSet()


class Exchange(ExchangeState):
    """The code that this worker and one peer hold of each other's."""

    def __init__(self, exchanges: "Exchanges", peer: Peer) -> None:
        super().__init__()
        self._exchanges, self._peer, self._packer = exchanges, peer, exchanges.agent.packer
        self._sending, self._applying = threading.RLock(), threading.Lock()
        self._requiring = threading.RLock()  # keeps `required` true of `catalog`
        self.unused: list[int] = []  # of `sent`: what the peer has yet to be told to drop
        self.origin: int | None = None
        self.copies: dict[int, Copy] = {}
        self._dropped: weakref.WeakValueDictionary[int, Uses] = weakref.WeakValueDictionary()
        self._failure = ""

    # Sending

    def deliver(
        self,
        all_uses: Iterable[Uses],
        catalog: Catalog | None,
        emptied: Iterable[tuple[Version, Version]] = (),
    ) -> int:
        """Send what the peer lacks of these. Returns how many bytes that took."""
        with self._sending:
            new_uses = {each.id: each for each in all_uses if each.id not in self.sent}
            emptied = [(earlier, each) for earlier, each in emptied if earlier.id in self.sent]
            needed = [version for each in new_uses.values() for version in each.versions]
            needed += [version for _, version in emptied]
            linked = (link for version in needed for link in version.with_links())
            versions = {each.id: each for each in linked if each.id not in self.sent}
            catalog = None if catalog is self.catalog_sent else catalog
            unused = self.unused[:]
            if self._peer.lost_because is not None or not (
                new_uses or versions or catalog or unused
            ):
                return 0
            delivery = (
                own_origin(),
                unused,
                catalog,
                [_describe_version(each) for each in versions.values()],
                [_describe_uses(each) for each in new_uses.values()],
                [(earlier.id, version.id) for earlier, version in emptied],
            )
            try:
                size: int = self._packer.send_delivery(self._peer, delivery)
            except MessageTooLarge as error:
                sized = [each.content for each in versions.values() if each.content.form]
                largest = max(sized, key=lambda content: content.form.size, default=None)
                named = f" The largest global in it is {largest.name!r}." if largest else ""
                raise MessageTooLarge(f"{error}{named}") from None
            del self.unused[: len(unused)]
            self.catalog_sent = catalog or self.catalog_sent
            delivered: list[Version | Uses] = [*versions.values(), *new_uses.values()]
            for each in delivered:
                on_end = partial(_note_unused, self.sent, self.unused, each.id)
                self.sent[each.id] = weakref.ref(each, on_end)
            return size

    def take_back(self, numbers: Iterable[int]) -> bool:
        """Returns whether the peer had any of them."""
        found = [number for number in numbers if number in self.sent]
        for number in found:
            _note_unused(self.sent, self.unused, number)
        return bool(found)

    def tell(self, notice: int | None) -> None:
        self._exchanges.notify(self._peer, notice)

    # Receiving

    def apply_deliveries(self) -> None:
        while self._due() and self._applying.acquire(blocking=False):
            try:
                if due := self._due():
                    del self._peer.deliveries[:1]
                    self._apply_first(due.pop())
            finally:
                self._applying.release()

    def _due(self) -> list[Epoch]:
        """The first delivery, if it is complete. Another thread may take it at any moment."""
        return [each for each in self._peer.deliveries[:1] if each.is_complete]

    def _apply_first(self, epoch: Epoch) -> None:
        try:
            self._apply(epoch, *self._packer.load_delivery(self._peer, epoch))
        except Exception as error:  # the calls that need it raise, and the next bring it again
            self._failure = f": {error!r}"
            self.tell(_SEND_AGAIN)
        finally:
            epoch.finish()

    def _apply(
        self,
        epoch: Epoch,
        origin: int,
        unused: list[int],
        catalog: Catalog | None,
        versions: list[Any],
        all_uses: list[Any],
        emptied: list[tuple[int, int]],
    ) -> None:
        if self.origin is None:
            self.origin = origin
            self._exchanges.note_origin(self._peer, origin)
        gone = [self.copies.pop(number) for number in unused if number in self.copies]
        for number in unused:
            if (uses := self.uses.pop(number, None)) is not None:
                self._dropped[number] = uses
                epoch.keep_for_earlier(uses)
        self._exchanges.note_dropped(
            [each for each in gone if origin_of(each.version.id) == origin]
        )
        for fields, links, streams in versions:
            content = Content._make(fields)
            content = content._replace(offer=content.offer and Offer(*content.offer))
            if content.form is not None:
                self._packer.own_memory(content.form)
            linked = [self.copies[number] for number in links]
            self.copies[content.id] = mirror.receive(content, linked, streams)
        for number, root, numbers, assigns, modules in all_uses:
            copies = {self.copies[each].version.key: self.copies[each] for each in numbers}
            held = tuple(each.version for each in copies.values())
            uses = self.uses[number] = Uses(number, Root(*root), held, frozenset(assigns), modules)
            uses.copies = copies
        for earlier, number in emptied:
            mirror.empty(earlier, self.copies[number])
        if catalog is not None:
            with self._requiring:
                self.catalog, self.is_parents = catalog, importer.is_parents(catalog)
                self.required_at = -1
            references.advance_clock()

    def find_dropped(self, number: int) -> Uses:
        if (uses := self._dropped.get(number)) is None:
            if self._peer.lost_because is not None:
                raise self._peer.lost_error("Loading the code of a message")
            raise RpcError(f"The code that this message uses could not be received{self._failure}.")
        return uses

    def has_sent_class(self, uses: Uses) -> bool:
        """Whether its root is a class that this peer has delivered, and so has itself."""
        if uses.root.kind != "value" or uses.root.key[1] != HEADER:
            return False
        return any(each.key == uses.root.key and each.id in self.copies for each in uses.versions)

    def supplier(self) -> Supplier:
        return Supplier(self.catalog, self._fetch, repr(self._peer.name))

    def _fetch(self, modules: list[str]) -> list[Found]:
        call = self._exchanges.agent.caller.call(self._peer, None, _supply, (modules,), None, -1)
        found = wait_or_give_up(call)
        return [each and (sources.Source(*each[0]), each[1]) for each in found]

    def require(self, modules: tuple[str, ...]) -> None:
        """Let these be the peer's versions, or raise. The empty name stands for its other code."""
        if self.required_at != sources.revision[0] or not self.required.issuperset(modules):
            importer.require(supplier := self.supplier(), modules)
            with self._requiring:
                if supplier.catalog is not self.catalog:
                    return
                if self.required_at != (revision := sources.revision[0]):
                    self.required, self.required_at = set(), revision
                self.required.update(modules)

    def close(self) -> list[Copy]:
        """Returns the peer's own versions, of which this worker now lets go."""
        for epoch in self._peer.deliveries[:]:
            try_set_result(epoch.applied, None)
        # Its messages that have arrived may have yet to be loaded.
        self._dropped.update(self.uses.copy())
        if (last := self._peer.epoch) is not None:
            last.kept.extend(self.uses.values())
        self.catalog, self.is_parents = None, False
        copies = list(self.copies.values())
        own = [each for each in copies if origin_of(each.version.id) == self.origin]
        for table in self.sent, self.uses, self.copies, self._peer.deliveries:
            table.clear()
        self._peer.epoch = None
        return own


def _note_unused(sent: dict[int, Any], unused: list[int], number: int, _: object = None) -> None:
    if sent.pop(number, None) is not None:
        unused.append(number)


def _describe_version(version: Version) -> tuple[Any, ...]:
    content = version.content._replace(offer=version.content.offer and tuple(version.content.offer))  # type: ignore[arg-type]
    return tuple(content), [link.id for link in version.links], tuple(map(next, version.streams))


def _describe_uses(uses: Uses) -> tuple[Any, ...]:
    numbers = [version.id for version in uses.versions]
    return uses.id, tuple(uses.root), numbers, tuple(uses.assigns), uses.modules


def _supply(modules: list[str]) -> list[Any]:
    return [each and (tuple(each[0]), each[1]) for each in importer.supply(modules)]


class Exchanges:
    """One worker's exchanges with its peers. `notify(peer, data)` reaches the peer's `notice`."""

    def __init__(self, agent: Any, notify: Any) -> None:
        self.agent, self.notify = agent, notify
        self._lock = threading.RLock()
        self._open: dict[Peer, Exchange] = {}
        self._common: dict[tuple[Peer, ...], Receivers] = {}
        self._of_all: list[Receivers] = []  # replaced on each change, so none is stored late
        self._has_peers = self._is_sweeping = False
        self._next_sweep = self._took = self._garbage = 0.0
        importer.start()
        _all.add(self)
        agent.control.post(agent.control.every, tuning.SWEEP_SECONDS, self._tick)

    def of(self, peer: Peer) -> Exchange:
        with self._lock:
            if (exchange := peer.exchange) is None:
                exchange = peer.exchange = Exchange(self, peer)
                if peer.lost_because is None:
                    self._open[peer] = exchange
            assert isinstance(exchange, Exchange)
            return exchange

    def own_peer(self) -> Peer:
        return self.agent.own  # type: ignore[no-any-return]

    def apply_deliveries(self, peer: Peer) -> None:
        self.of(peer).apply_deliveries()

    # Which code the receivers have themselves

    def add_peer(self, peer: Peer) -> None:
        manifest = peer.manifest
        if peers.is_enabled() and (manifest is None or peers.IS_PEER in manifest):
            manifests = () if manifest is None else (manifest,)
            peer.receivers = gathering.new_receivers(None, manifests, manifest is None)
            self._has_peers = True
        self._of_all = []

    def note_origin(self, peer: Peer, origin: int) -> None:
        earlier = peer.receivers or self.agent.packer.any_receivers
        peer.receivers = gathering.new_receivers(origin, earlier.manifests, earlier.by_source)

    def common_receivers(self, targets: list[Peer]) -> Receivers:
        each = [peer.receivers for peer in targets] if self._has_peers else []
        if not each or not all(one and (one.manifests or one.by_source) for one in each):
            return self.agent.packer.any_receivers  # type: ignore[no-any-return]
        with self._lock:
            if (found := self._common.get(key := tuple(targets))) is None:
                if len(self._common) >= tuning.CACHED_CODE:
                    self._common.clear()
                manifests = tuple(m for one in each if one for m in one.manifests)
                by_source = any(one.by_source for one in each if one)
                found = self._common[key] = gathering.new_receivers(None, manifests, by_source)
            return found

    def receivers_of_all(self) -> Receivers:
        """For a value whose receiver is not known yet."""
        if not (found := self._of_all):
            others = [peer for peer in self.agent.live_peers() if peer is not self.agent.own]
            found.append(self.common_receivers(others))
        return found[0]

    def notice(self, peer: Peer, data: int | None) -> None:
        if data is _SEND_AGAIN:
            exchange = self.of(peer)
            exchange.sent.clear()
            exchange.catalog_sent = None
        elif peer.manifest is not None and (data > 0) != (abs(data) in peer.manifest):
            peer.manifest.symmetric_difference_update([abs(data)])
            self.agent.loop.spawn(gathering.forget_references)

    # Loading

    def enter(self, peer: Peer | None, uses: Uses, hold: Hold | None, kept: Catalog | None) -> Any:
        exchange = peer and self.of(peer)
        if kept is not None:
            self.require_kept(kept, uses.modules)
        elif exchange and hold:
            exchange.require(("", *uses.modules))
        is_reply = peer is not None and hold is None
        tell = exchange.tell if exchange else lambda _: None
        return mirror.enter(uses, self.agent.packer, hold, is_reply, kept is not None, tell)

    def keep_modules(self, catalog: Catalog, peer: Peer | None) -> None:
        importer.keep(catalog, None if peer is None else self.of(peer).supplier())

    def require_kept(self, catalog: Catalog, modules: tuple[str, ...]) -> None:
        importer.require(importer.lasting_supplier(catalog), modules)

    # Letting go

    def note_dropped(self, copies: list[Copy]) -> None:
        """Their origin has dropped them, and so must the neighbours that we sent them to."""
        numbers = [each.version.id for each in copies]
        for exchanges in list(_all) if numbers else ():
            if [each for each in list(exchanges._open.values()) if each.take_back(numbers)]:
                gathering.forget_references()
        in_classes = [each.version.content for each in copies if each.version.content.home is None]
        self._garbage += sum(content.form.size for content in in_classes if content.form)

    def peer_lost(self, peer: Peer) -> None:
        """On the control thread, where no finalizer may run."""
        with self._lock:
            self._common.clear()
            self._of_all, exchange = [], self._open.pop(peer, None)
        if exchange is not None or peer.deliveries:
            self.agent.loop.spawn(self._let_go, (peer, self.of(peer)))

    def _let_go(self, peer: Peer, exchange: Exchange) -> None:
        exchange.apply_deliveries()
        copies = exchange.close()
        self.note_dropped(copies)
        peer.receivers = None
        if exchange.origin is not None:
            importer.caller_left(exchange.origin)
            gathering.forget_references(keep_lasting=True)
        if copies:  # what its code has loaded here may be far larger than what it sent
            self._garbage = tuning.COLLECT_BYTES

    def _tick(self) -> None:
        has_work = self._garbage >= tuning.COLLECT_BYTES or gathering.may_hold_garbage()
        has_work = has_work or any(each.unused for each in list(self._open.values()))
        if has_work and not self._is_sweeping and time.monotonic() >= self._next_sweep:
            self._is_sweeping = True
            self.agent.loop.spawn(self._sweep)

    def _sweep(self) -> None:
        began = time.thread_time()
        try:
            with namespaces.lock:
                gathering.forget_references(keep_lasting=True)
                self.agent.packer.forget_types()
                emptied = bindings.sweep(self.agent.packer)
                generators.sweep()
                sentinels.sweep()
            took = time.thread_time() - began
            # The lesser of two, since one that found much to free says nothing about the next.
            self._next_sweep = time.monotonic() + min(took, self._took) * tuning.SWEEP_SPACING
            self._took = took
            for exchanges in list(_all):
                for exchange in list(exchanges._open.values()):
                    exchange.deliver((), None, emptied)
            if self._garbage >= tuning.COLLECT_BYTES:
                self._garbage = 0
                gc.collect()
        finally:
            self._is_sweeping = False

    def close(self) -> None:
        _all.discard(self)
        for peer in list(self.agent.peers.values()):
            if self._open.pop(peer, None) is not None or peer.deliveries:
                self.of(peer).close()
            peer.exchange = peer.receivers = None
        self.agent.packer.forget_types()
        if importer.stop():
            with namespaces.lock:
                gathering.forget_references()
                bindings.forget_all()
                generators.forget_all()


def _served_supplier() -> Supplier | None:
    call = call_being_served()
    if call is None or call.peer.lost_because is not None:
        return None
    exchange: Any = call.peer.exchange
    return exchange and exchange.supplier()  # type: ignore[no-any-return]


def _served_hold() -> Hold | None:
    call = call_being_served()
    return call and call.hold


importer.current_supplier[:] = [_served_supplier]
overlap.current_hold[:] = [_served_hold]
