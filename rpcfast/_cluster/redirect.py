"""Tells whoever opens a door at a running group's address that the group is elsewhere.

Without this, a worker restarted at that address would begin a second group. All but `_look_up`
runs on the control thread.
"""

import logging
import threading
import time

from rpcfast._cluster.locations import Endpoint, Location
from rpcfast._transport.context import SecureContext
from rpcfast._transport.rendezvous import HungUp, Letter, NobodyThere, NotLetIn, RendezvousClient
from rpcfast.errors import StartupError

log = logging.getLogger("rpcfast")


class Redirect:
    """`found_nobody` is set once every address of the place has been tried in vain."""

    def __init__(
        self, context: SecureContext, place: Location, spots: list[Endpoint], letter: Letter
    ) -> None:
        self._context, self._place, self._spots, self._letter = context, place, spots, letter
        self._knocks: list[RendezvousClient] = []
        self._lookup: threading.Thread | None = None
        self._answered = self._warned = False
        self.found_nobody = False

    def tend(self) -> None:
        """Read the answers so far, and begin another round if all are in."""
        if self._knocks:
            self._knocks = [knock for knock in self._knocks if not self._is_over(knock)]
            if self._knocks:
                return
            self.found_nobody, self._answered = not self._answered, False
        for spot in self._spots:
            self._knocks.append(RendezvousClient(self._context, spot.address, spot.port))
            self._knocks[-1].send({**self._letter, "kind": "signpost", "job": spot.job})
        # A host that comes back may have a new address, and a name server may be slow.
        if self._lookup is None or not self._lookup.is_alive():
            self._lookup = threading.Thread(target=self._look_up, name="rpcfast-names", daemon=True)
            self._lookup.start()

    def _look_up(self) -> None:
        try:
            self._spots = self._place.spots()
        except (OSError, StartupError) as error:
            log.debug("Cannot find %s: %s", self._place, error)

    def _is_over(self, knock: RendezvousClient) -> bool:
        try:
            answer = knock.receive(time.monotonic())
        except (NobodyThere, NotLetIn, HungUp):
            knock.close()
            return True
        if answer is None:
            return False
        knock.close()
        self._answered |= answer[0]["kind"] == "noted"
        if answer[0].get("group") not in (None, self._letter["group"]) and not self._warned:
            self._warned = True
            log.warning("Another group now has %s, so nobody can join this one.", self._place)
        return True

    def close(self) -> None:
        while self._knocks:
            self._knocks.pop().close()
