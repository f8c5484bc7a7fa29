"""Tells a worker that listens at a running group's address that the group is elsewhere.

Without this, a worker restarted at that address would begin a second group. All but `_look_up`
runs on the control thread.
"""

import logging
import time

from rpcfast._cluster.rendezvous_location import GroupEndpoint, Location
from rpcfast._runtime.threads import OwnThread
from rpcfast._transport.rendezvous import (
    Disconnected,
    HandshakeFailed,
    Header,
    NotListening,
    RendezvousClient,
)
from rpcfast._transport.security.context import SecureContext
from rpcfast.errors import StartupError

log = logging.getLogger("rpcfast")


class Redirect:
    """`found_nobody` is set once every address of the location has been tried in vain."""

    def __init__(
        self,
        context: SecureContext,
        location: Location,
        endpoints: list[GroupEndpoint],
        header: Header,
    ) -> None:
        self._context, self._location, self._endpoints, self._header = (
            context,
            location,
            endpoints,
            header,
        )
        self._clients: list[RendezvousClient] = []
        self._lookup: OwnThread | None = None
        self._answered = self._warned = False
        self.found_nobody = False

    def poll(self) -> None:
        """Read the replies so far, and begin another round if all are in."""
        if self._clients:
            self._clients = [client for client in self._clients if not self._is_over(client)]
            if self._clients:
                return
            self.found_nobody, self._answered = not self._answered, False
        for endpoint in self._endpoints:
            self._clients.append(RendezvousClient(self._context, endpoint.address, endpoint.port))
            self._clients[-1].send(self._location.header("redirect", endpoint) | self._header)
        # A host that comes back may have a new address, and a name server may be slow.
        if self._lookup is None or not self._lookup.is_alive():
            self._lookup = OwnThread("rpcfast-names", self._look_up)
            self._lookup.start()

    def _look_up(self) -> None:
        try:
            self._endpoints = self._location.endpoints()
        except (OSError, StartupError) as error:
            log.debug("Cannot find %s: %s", self._location, error)

    def _is_over(self, client: RendezvousClient) -> bool:
        try:
            reply = client.receive(time.monotonic())
        except (NotListening, HandshakeFailed, Disconnected):
            client.close()
            return True
        if reply is None:
            return False
        client.close()
        self._answered |= reply[0]["kind"] == "noted"
        if reply[0].get("group") not in (None, self._header["group"]) and not self._warned:
            self._warned = True
            log.warning("Another group now has %s, so nobody can join this one.", self._location)
        return True

    def close(self) -> None:
        while self._clients:
            self._clients.pop().close()
