"""Holds the group's rendezvous port, and passes each request there to the part that serves it.

The host is the senior member among those that can listen at the group's address. When no such
member is left, the coordinator opens a fallback port, and redirects to it any worker that starts
at that address. Until the redirect comes, the marks of `presence.py` and the standing connections
of a few members on other hosts keep that worker from beginning a second group.

Everything here runs on the control thread.
"""

import logging
from collections.abc import Callable, Iterable
from functools import partial

from rpcfast._cluster import rank_assignment
from rpcfast._cluster.admission import Admission
from rpcfast._cluster.bootstrap import Bootstrap, Redirected
from rpcfast._cluster.group import Group
from rpcfast._cluster.membership import PROTOCOL, Member
from rpcfast._cluster.monitor_server import serve_query
from rpcfast._cluster.presence import FileMark, PortMark
from rpcfast._cluster.rank_assignment import Refusal
from rpcfast._cluster.redirect import Redirect
from rpcfast._cluster.rendezvous_location import FileLocation, GroupEndpoint, Location, TcpLocation
from rpcfast._config.options import Options
from rpcfast._rpc.agent import Agent
from rpcfast._transport.rendezvous import (
    STANDING_CONNECTIONS,
    RendezvousRequest,
    RendezvousServer,
    StandingConnection,
)
from rpcfast._transport.security.context import SecureContext
from rpcfast.errors import StartupError

log = logging.getLogger("rpcfast")


class RendezvousHost:
    def __init__(
        self,
        context: SecureContext,
        agent: Agent,
        location: Location,
        options: Options,
        world_size: int | None,
    ) -> None:
        self._context, self._agent, self._location = context, agent, location
        self._options, self._world_size = options, world_size
        self._server: RendezvousServer | None = None
        self._alias: RendezvousServer | None = None
        self._fallback: RendezvousServer | None = None
        self._redirect: Redirect | None = None
        # While the group forms:
        self._bootstrap: Bootstrap | None = None
        self._avoids: Callable[[], int | None] = lambda: None
        self._deferred: list[RendezvousRequest] = []
        # Afterwards:
        self._group: Group | None = None
        self._admission: Admission | None = None
        self._host: Member | None = None
        self._needs_mark = world_size is None
        self._mark: PortMark | FileMark | None = None
        self._standing: StandingConnection | None = None

    def _listen(self, address: str, ports: Iterable[int]) -> RendezvousServer:
        return RendezvousServer(self._context, self._agent.control, address, ports, self._route)

    def claim(self, endpoints: list[GroupEndpoint], as_rank_0: bool) -> str | None:
        """Try to open the group's rendezvous port here, and return its address."""
        claimed = self._location.claim(self._listen, endpoints, as_rank_0=as_rank_0)
        if claimed is None:
            return None
        self._server, address = claimed
        return address

    def _route(self, request: RendezvousRequest) -> None:
        header, bootstrap = request.header, self._bootstrap
        kind, token = header.get("kind"), header.get("token")
        forming = bootstrap is not None and not bootstrap.outcome.done()
        location = self._location
        if request.server is self._alias and location.alias:
            location = location.alias
        if token and location.token and token != location.token:
            request.reply({"kind": "other_group"})
        elif location.job.excludes(header.get("job", ())):
            request.reply({"kind": "other_job", "job": location.job.names})
        elif self._group is None and not (forming and (self._world_size or kind == "redirect")):
            self._deferred.append(request)
        elif kind == "redirect":
            self._redirected(request)
        elif kind == "query":
            serve_query(self._agent, request, bootstrap.progress() if bootstrap else None)
        else:
            self._join(request)

    def _route_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for request in deferred:
            self._route(request)

    def _join(self, request: RendezvousRequest) -> None:
        try:
            rank_assignment.check_settings(request.header, self._world_size, self._options.encrypt)
            if self._admission:
                self._admission.admit(request, request.server is not self._fallback)
            elif Member(*request.header["member"]).is_client:
                self._deferred.append(request)
            elif self._bootstrap:
                self._bootstrap.add(Member(*request.header["member"]), request.client)
        except Refusal as refusal:
            if self._bootstrap:
                self._bootstrap.note_refusal(refusal)
            request.reply({"kind": "refused", "reason": str(refusal), "may_pass": refusal.may_pass})

    def form_group(self, own: Member, address: str, avoids: Callable[[], int | None]) -> Bootstrap:
        """`avoids()` is a group that this worker must not be redirected back into."""
        assert self._server is not None
        bootstrap = Bootstrap(self._agent.control, self._server, own, self._world_size)
        self._bootstrap, self._avoids = bootstrap, avoids
        if self._world_size == 1:
            bootstrap.complete()
        elif self._world_size is None:
            lives, control = partial(self.group_lives, address), self._agent.control
            control.after(self._location.redirect_seconds, bootstrap.complete_unless, lives)
        self._route_deferred()
        return bootstrap

    def group_lives(self, address: str) -> bool:
        """Whether members of an elastic group have outlived the last holder of this port."""
        assert self._server is not None
        return self._location.is_marked(address) or self._server.has_standing_connection()

    def _redirected(self, request: RendezvousRequest) -> None:
        request.reply({"kind": "noted", "group": self._group and self._group.id})
        header = request.header
        fits = header.get("protocol") == PROTOCOL and header["world_size"] == self._world_size
        if self._bootstrap and fits and header["group"] != self._avoids():
            self._bootstrap.cancel(Redirected(header["address"], header["port"]))

    def serve(self, group: Group) -> None:
        """Begin to serve a running group. Every member does, since any may have to take over."""
        if group.membership.is_client:
            return
        self._group, self._admission, self._bootstrap = group, Admission(group), None
        group.listeners.append(self._members_changed)
        group.tick_listeners.append(self._review)
        if self._server:
            self._open_alias(group)
        self._show_presence(group)
        self._route_deferred()

    def _members_changed(self, *_: object) -> None:
        if self._host is not None:  # or else a review is due already
            self._host = None
            self._agent.control.post(self._review)

    def _show_presence(self, group: Group) -> Member:
        """Returns the member that should hold the rendezvous port."""
        location, address = self._location, group.rendezvous_address
        if self._needs_mark:
            try:
                self._mark, self._needs_mark = location.mark(address), False
            except OSError as error:
                log.debug("Cannot mark the group as living yet: %s", error)
        if self._host is None:
            members = sorted(group.membership.live.values(), key=lambda m: (m.seniority, m.uid))
            self._host = next((each for each in members if each.can_host), members[0])
            standing = [each.uid for each in members if not each.can_host][:STANDING_CONNECTIONS]
            number = standing.index(self._context.uid) if self._context.uid in standing else None
            if self._standing and self._standing.number != number:
                self._standing.close()
                self._standing = None
            if number is not None and self._world_size is None and not self._standing:
                assert isinstance(location, TcpLocation)  # through a file, any member can host
                port = location.endpoint_at(address).port
                self._standing = StandingConnection(self._context, address, port, number)
        if self._standing:
            self._standing.drain()
        return self._host

    def _open_alias(self, group: Group) -> None:
        if alias := self._location.alias:
            endpoints = [alias.endpoint_at(group.rendezvous_address)]
            try:
                claimed = alias.claim(self._listen, endpoints, as_rank_0=True)
            except StartupError as error:
                log.debug("The group is not at the default port too: %s", error)
            else:
                self._alias = claimed[0] if claimed else None

    def _review(self) -> None:
        group, admission = self._group, self._admission
        if group is None or admission is None or group.shutdown.finished.done():
            self.close()
            return
        admission.reply_to_pending()
        host = self._show_presence(group)
        if host.uid != self._context.uid:
            if not admission.pending:
                self._stop_hosting()
        elif self._server is None:
            try:
                self._take_over(group, host.can_host)
            except (OSError, StartupError) as error:
                log.debug("Cannot take over the group's address yet: %s", error)

    def _take_over(self, group: Group, can_host: bool) -> None:
        location = self._location
        if isinstance(location, FileLocation):
            # A port tells by itself whether it is taken. A file may name a host long gone.
            endpoints = location.endpoints()
            vacant = all(int(each.token) in group.membership.departed for each in endpoints)
            vacant |= bool(self._redirect and self._redirect.found_nobody)
        else:
            endpoints, vacant = [location.endpoint_at(group.rendezvous_address)], can_host
        if vacant and self.claim(endpoints, as_rank_0=False):
            self._stop_redirecting()
            self._open_alias(group)
        else:
            self._redirect = self._redirect or self._start_redirecting(group, endpoints)
            self._redirect.poll()

    def _start_redirecting(self, group: Group, endpoints: list[GroupEndpoint]) -> Redirect:
        if self._fallback is None:
            listen_at = self._location.listen_address(group.rendezvous_address)
            self._fallback = self._listen(listen_at, self._location.free_ports)
        where = {"address": group.own_address, "port": self._fallback.port}
        what = {"protocol": PROTOCOL, "world_size": self._world_size, "group": group.id}
        return Redirect(self._context, self._location, endpoints, where | what)

    def _stop_redirecting(self) -> None:
        if self._redirect:
            self._redirect.close()
            self._redirect = None

    def close(self) -> None:
        if self._bootstrap:
            self._bootstrap.outcome.cancel()  # which ends its timers
        self._stop_hosting()
        for held in self._mark, self._standing:
            if held:
                held.close()
        self._group = self._mark = self._standing = None

    def _stop_hosting(self) -> None:
        self._stop_redirecting()
        if self._server:
            self._location.release()
        for server in self._server, self._alias, self._fallback:
            if server:
                server.close()
        self._server = self._alias = self._fallback = None
