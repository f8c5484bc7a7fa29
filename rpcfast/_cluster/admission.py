"""Admits workers to a group that is running. Everything here runs on the control thread."""

from typing import NamedTuple

from rpcfast._cluster import rank_assignment
from rpcfast._cluster.group import Group, GroupState
from rpcfast._cluster.membership import Cause, Member
from rpcfast._transport import addresses
from rpcfast._transport.rendezvous import RendezvousRequest
from rpcfast._transport.transport import Contact


class _Pending(NamedTuple):
    request: RendezvousRequest
    unaware: set[int]  # the members that have yet to acknowledge the new one


class Admission:
    def __init__(self, group: Group) -> None:
        self._group = group
        self.pending: dict[int, _Pending] = {}
        group.on_member_added = self._acknowledged

    def admit(self, request: RendezvousRequest, at_group_address: bool) -> None:
        """Raises Refusal."""
        group, membership = self._group, self._group.membership
        if group.shutdown.finished.done() or request.header["avoid"] == group.id:
            request.reply({"kind": "later"})
            return
        member = rank_assignment.assign(
            Member(*request.header["member"]), membership, group.world_size
        )
        if at_group_address and self._host_has_changed():
            member = _with_address(member, group.own_address)
        others = set() if group.is_star else membership.live.keys() - {member.uid, membership.own}
        # Frames from an unknown sender are dropped, so all members must know it before it may
        # speak. Clients are not waited for: see `Group._joined`.
        self.pending[member.uid] = _Pending(request, others)
        membership.add(member)
        for uid in others:
            group.send(uid, "add_member", tuple(member))
        self.reply_to_pending()

    def _acknowledged(self, sender: int, added: int) -> None:
        if pending := self.pending.get(added):
            pending.unaware.discard(sender)
            if not pending.unaware:
                self.reply_to_pending()

    def reply_to_pending(self) -> None:
        membership = self._group.membership
        for uid, (request, unaware) in list(self.pending.items()):
            silent = [membership.live[other].name for other in unaware if other in membership.live]
            if membership.find(uid) and silent:
                reason = f"these members have not answered: {', '.join(silent)}"
                request.reply({"kind": "waiting", "reason": reason})
                continue
            del self.pending[uid]
            if not membership.find(uid):
                request.reply({"kind": "later"})
            elif not request.reply({"kind": "admitted", "state": self._state()}):
                membership.remove(uid, "it gave up joining", Cause.LEFT)

    def _host_has_changed(self) -> bool:
        """If so, an empty address, which stands for the rendezvous host's, would mislead."""
        return not addresses.is_local(self._group.rendezvous_address)

    def _state(self) -> GroupState:
        group = self._group
        members = [*group.membership.live.values(), *group.membership.clients.values()]
        if self._host_has_changed():
            members = [_with_address(member, group.rendezvous_address) for member in members]
        return GroupState(group.id, group.world_size, members, group.membership.history())


def _with_address(member: Member, address: str) -> Member:
    contact = Contact(*member.contact)
    return member._replace(contact=list(contact._replace(address=contact.address or address)))
