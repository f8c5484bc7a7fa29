"""Who may have which rank and name in a group. No sockets, threads or clocks."""

from collections.abc import Iterable
from typing import Any

from rpcfast._cluster.membership import PROTOCOL, Member, Membership
from rpcfast._config.worker_info import FIRST_CLIENT_RANK


class Refusal(Exception):
    """With `may_pass`, the cause may soon go: a dead worker's rank is about to be freed."""

    def __init__(self, reason: str, may_pass: bool = False) -> None:
        super().__init__(reason)
        self.may_pass = may_pass


def check_settings(theirs: dict[str, Any], world_size: int | None, encrypt: bool) -> None:
    if theirs.get("protocol") != PROTOCOL:
        raise Refusal(
            f"it speaks protocol version {theirs.get('protocol')} and the group speaks version "
            f"{PROTOCOL}; install the same rpcfast everywhere"
        )
    if theirs["world_size"] != world_size and not Member(*theirs["member"]).is_client:
        sizes = [size or "none (elastic)" for size in (theirs["world_size"], world_size)]
        raise Refusal(f"its world size is {sizes[0]} and the group's world size is {sizes[1]}")
    if theirs["encrypt"] != encrypt:
        raise Refusal(f"it has encrypt={theirs['encrypt']} and the group has encrypt={encrypt}")


def _describe(member: Member) -> str:
    return f"rank {member.rank}, process {member.pid} on {member.host}"


def check_rank_is_free(member: Member, members: Iterable[Member]) -> None:
    for other in members:
        if other.rank == member.rank and other.uid != member.uid:
            reason = f"duplicate rank {member.rank}: {other.name!r} ({_describe(other)}) has it"
            raise Refusal(reason, may_pass=True)


def check_name_is_free(member: Member, members: Iterable[Member]) -> None:
    for other in members:
        if other.name == member.name and other.uid != member.uid:
            reason = f"duplicate name {member.name!r}: it is not unique ({_describe(other)} has it)"
            raise Refusal(reason, may_pass=True)


def assign(member: Member, membership: Membership, world_size: int | None) -> Member:
    """Fill in the rank (if -1) and the name (if empty) of a worker that joins a running group."""
    if known := membership.find(member.uid):
        return known
    if member.uid in membership.departed:
        raise Refusal("the group could not reach it; check its advertised address and port range")
    if member.is_client:
        check_rank_is_free(member, membership.clients.values())
        return member
    live = list(membership.live.values())
    former = membership.gone.values()
    if member.rank < 0:
        taken = {each.rank for each in live}
        own_earlier = {each.rank for each in former if each.name == member.name} - taken
        taken.update(
            each.rank for each in membership.departed.values() if each.rank < FIRST_CLIENT_RANK
        )
        if not member.name:  # its name will follow from its rank
            numbers = (each.name.removeprefix("worker") for each in live)
            taken |= {int(number) for number in numbers if number.isdecimal()}
        member = member._replace(rank=min(own_earlier or set(range(len(taken) + 1)) - taken))
    seniority = member.rank if world_size else 1 + max(each.seniority for each in live)
    member = member._replace(name=member.name or f"worker{member.rank}", seniority=seniority)
    check_name_is_free(member, live)
    check_rank_is_free(member, live)
    return member


def show_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 32} more" if len(ranks) > 32 else ""
    return ", ".join(map(str, ranks[:32])) + more
