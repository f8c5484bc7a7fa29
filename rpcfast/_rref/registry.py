"""One worker's registry: the values that it owns, and the copies that it holds.

The control thread alone empties the outbox and touches the ledger, so that ADDs, DROPs and census
answers reach each owner in the order they were made.
"""

from functools import partial
from typing import Any

from rpcfast._rpc.agent import RREF, Agent
from rpcfast._rpc.peer import Peer
from rpcfast._rref.ledger import MAKER, Ledger, RefCopy, RefId
from rpcfast._rref.outbox import Outbox
from rpcfast._rref.slot import RegistryState, Slot
from rpcfast._rref.tuning import BATCH_SECONDS
from rpcfast.errors import CallTimeout, RpcError


class Registry(RegistryState):
    def __init__(self, agent: Agent) -> None:
        flush_soon = partial(agent.control.after, BATCH_SECONDS, self._flush)
        super().__init__(agent, Outbox(agent.control.mailbox, flush_soon))
        self._kept: dict[RefId, Slot] = {}
        self._freed: list[Slot] = []
        self._questions: dict[int, tuple[int, frozenset[int]]] = {}
        self._ledger = Ledger(self._keep, self._free, self._ask, self._members)

    def new_copy(self, holder: int) -> RefCopy:
        return self.uid, self.next_number(), holder

    def counts(self) -> dict[str, int]:
        return {
            "num_owner_rrefs": len(self.slots),
            "num_user_rrefs": len(self.outbox.held),
            "num_forks": sum(map(len, list(self._ledger.copies.values()))),
        }

    def owned(self) -> list[tuple[Any, str]]:
        """Each value that is here, with the name of the function that made it."""
        return [
            (slot.future.value(), slot.maker or "RRef")
            for _, slot in self.slots.items()
            if slot.future.done() and slot.future.exception() is None
        ]

    def close(self) -> None:
        self.closed = True
        for _, slot in self.slots.items():
            slot.settle(None, RpcError("The group shut down before this RRef had its value."))
        self._kept.clear()
        self.outbox.close()

    # The rest runs on the control thread.

    def _flush(self) -> None:
        for owner, batch in self.outbox.take(self._freed).items():
            if owner == self.uid:
                self._ledger.apply(batch)
            else:
                self._tell(owner, "changes", batch)
        self._let_go()

    def _tell(self, uid: int, *message: Any) -> None:
        if uid in self.agent.peers:
            self.agent.caller.notify(self.agent.peers[uid], RREF, message)

    def notice(self, peer: Peer, kind: str, *details: Any) -> None:
        if kind == "changes":
            self._ledger.apply(details[0])
        elif kind == "census":
            self._questions[peer.uid] = details[0], details[1]
            self._answer_questions()
        elif kind == "answer":
            self._ledger.answered(peer.uid, *details)
        else:
            ref, text = details
            self.agent.loop.spawn(self.slot(ref).settle, (None, CallTimeout(text)))
        self._let_go()

    def peer_lost(self, peer: Peer) -> None:
        self.dead.add(peer.uid)
        for ref, slot in self.slots.items():
            if ref[0] == peer.uid and not slot.future.done():
                self.agent.loop.spawn(self.orphan, (ref, slot))
        self._ledger.worker_died(peer.uid)
        self._answer_questions()
        self._let_go()

    def _answer_questions(self) -> None:
        for owner, (census, dead) in list(self._questions.items()):
            # One that we never met died before we joined, and can have sent us nothing.
            if all(uid in self.dead or uid not in self.agent.peers for uid in dead):
                del self._questions[owner]
                self._flush()
                held = [
                    (ref, copy)
                    for copy, (its_owner, ref) in self.outbox.held.copy().items()
                    if its_owner == owner and copy[MAKER] in dead
                ]
                self._tell(owner, "answer", census, held)

    def _members(self) -> list[int]:
        return [peer.uid for peer in self.agent.live_peers(clients=True)]

    def _ask(self, member: int, census: int, dead: frozenset[int]) -> None:
        self._tell(member, "census", census, dead)

    def _keep(self, ref: RefId) -> None:
        self._kept[ref] = self.slot(ref)

    def _free(self, ref: RefId) -> None:
        self._freed.append(self._kept.pop(ref))

    def _let_go(self) -> None:
        """A value's finalizer is user code, so the last reference is dropped on the pool."""
        if self._freed:
            freed, self._freed = self._freed, []
            self.agent.loop.spawn(freed.clear)
