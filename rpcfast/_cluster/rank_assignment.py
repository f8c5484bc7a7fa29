"""Who may take which seat, before and after a group has formed. No sockets, threads or clocks."""

from collections.abc import Iterable
from typing import Any

from rpcfast._cluster.membership import PROTOCOL, Member, Membership


class Refusal(Exception):
    """With `may_pass`, the cause may soon go: a dead worker's seat is about to be freed."""

    def __init__(self, reason: str, may_pass: bool = False) -> None:
        super().__init__(reason)
        self.may_pass = may_pass


def check_terms(theirs: dict[str, Any], world_size: int | None, encrypt: bool) -> None:
    if theirs.get("protocol") != PROTOCOL:
        raise Refusal(
            f"it speaks protocol version {theirs.get('protocol')} and the group speaks version "
            f"{PROTOCOL}; install the same rpcfast everywhere"
        )
    if theirs["world_size"] != world_size:
        sizes = [size or "none (elastic)" for size in (theirs["world_size"], world_size)]
        raise Refusal(f"its world size is {sizes[0]} and the group's world size is {sizes[1]}")
    if theirs["encrypt"] != encrypt:
        raise Refusal(f"it has encrypt={theirs['encrypt']} and the group has encrypt={encrypt}")


def _describe(card: Member) -> str:
    return f"rank {card.rank}, process {card.pid} on {card.host}"


def check_rank_is_free(card: Member, seated: Iterable[Member]) -> None:
    for other in seated:
        if other.rank == card.rank and other.uid != card.uid:
            reason = f"duplicate rank {card.rank}: {other.name!r} ({_describe(other)}) has it"
            raise Refusal(reason, may_pass=True)


def check_name_is_free(card: Member, seated: Iterable[Member]) -> None:
    for other in seated:
        if other.name == card.name and other.uid != card.uid:
            reason = f"duplicate name {card.name!r}: it is not unique ({_describe(other)} has it)"
            raise Refusal(reason, may_pass=True)


def seat_latecomer(card: Member, membership: Membership, world_size: int | None) -> Member:
    """Complete the card of a worker that joins a running group. Rank -1 and name "" are unset."""
    if card.uid in membership.live:
        return membership.live[card.uid]
    if card.uid in membership.gone:
        raise Refusal("the group could not reach it; check its advertised address and port range")
    live = list(membership.live.values())
    former = [each for each in membership.gone.values() if each is not None]
    if card.rank < 0:
        taken = {each.rank for each in live}
        own_earlier = {each.rank for each in former if each.name == card.name} - taken
        taken |= {each.rank for each in former}
        if not card.name:  # its name will follow from its rank
            numbers = (each.name.removeprefix("worker") for each in live)
            taken |= {int(number) for number in numbers if number.isdecimal()}
        card = card._replace(rank=min(own_earlier or set(range(len(taken) + 1)) - taken))
    seniority = card.rank if world_size else 1 + max(each.seniority for each in live)
    card = card._replace(name=card.name or f"worker{card.rank}", seniority=seniority)
    check_name_is_free(card, live)
    check_rank_is_free(card, live)
    return card


def show_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 32} more" if len(ranks) > 32 else ""
    return ", ".join(map(str, ranks[:32])) + more
