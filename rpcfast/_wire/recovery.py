"""Decides when a channel's connections are replaced, and when its peer is lost.

No sockets, threads or clocks: events and the passing of time are told to it.

    CONNECTING --all authenticated--> UP --closed, or stalled--> PAUSED
        ^   `--closed, or too slow------------------------------> | ^
        |                                                         v | no answer
        `------------------it accepts a connection------------ CHECKING

Only handshakes, which need no GIL at the peer, decide whether a channel is up. A stall counts only
while the peer answers probes, which shows that it is reading. So a peer that holds its GIL is never
lost. The peer is lost when the channel has been down for `timeout` and the group confirms it, when
three connections in a row have stalled, or on proof that it has gone: its address refuses a
connection, or what listens there refuses credentials that were made for it.
"""

import enum
from typing import Protocol

from rpcfast._wire.session import Session

# As shares of the timeout. Silence closes a connection after 0.2 to 0.3 of it, which leaves the
# rest for restoring the link.
HEARTBEAT_INTERVAL = 0.1
HEARTBEAT_PATIENCE = 0.2
_SILENCE_BEFORE_CLOSE = 0.28
_ATTEMPT_PATIENCE = 0.5
_STALL_PATIENCE = 0.25

_FIRST_PAUSE_SECONDS = 0.05  # what a peer sent just before a break may still be on its way in
_LONGEST_PAUSE_SECONDS = 0.25
_CONNECT_SECONDS = 1.0  # when TCP would begin to back off
_LEAST_STALL_SECONDS = 1.0  # several probes
_STALL_BYTES = 1 << 20  # a larger frame gets more time, in proportion
_MAX_STALLS = 3
_MAX_REFUSALS = 2  # one may be about the previous holder of the address


class State(enum.Enum):
    CONNECTING = enum.auto()
    UP = enum.auto()
    PAUSED = enum.auto()
    CHECKING = enum.auto()


class Actions(Protocol):
    def check_address(self) -> None:
        """Leads to `address_accepts`, `address_refuses` or `address_fails`, or to nothing."""

    def reconnect(self) -> None:
        """Replace the connections with those of a new epoch, and send what is retained."""

    def probe(self) -> None:
        """Leads to `answered` if the peer reads, after the session has been told its progress."""

    def restored(self, seconds: float) -> None: ...

    def is_confirmed(self, seconds: float) -> bool:
        """Whether being down for so long, which is past the timeout, now counts as a loss."""

    def lost(self, reason: str, is_certain: bool = False) -> None:
        """Nothing more may be told to the Recovery after this."""


class Recovery:
    def __init__(
        self, session: Session, connections: int, timeout: float, actions: Actions
    ) -> None:
        self._session, self._connections = session, connections
        self._timeout, self._actions = timeout, actions
        self.state = State.CONNECTING
        self._in_state = 0.0
        self._connected = self._authenticated = self._closed = self._refusals = self._stalls = 0
        self._was_up = False
        self._pause = _FIRST_PAUSE_SECONDS
        self._trouble = "it did not answer"
        self._down = 0.0  # since the channel last did its job
        self._silence = 0.0  # how long it may have been down before we noticed
        self._stalled = 0.0
        self._acknowledged = 0
        self._since_probe: float | None = None  # None while no probe is on its way
        self._was_answered = False

    def _enter(self, state: State) -> None:
        self.state, self._in_state = state, 0.0

    @property
    def outage(self) -> float:
        """For how long the channel has been down, while it is not UP."""
        return self._down + self._silence

    def is_settled(self) -> bool:
        """Whether time means nothing to it, until a frame is sent or a connection closes."""
        return self.state is State.UP and self._session.oldest is None and not self._down

    def awaits_answer(self) -> bool:
        """Whether frames are unacknowledged, and so is a probe about them."""
        return self._since_probe is not None and self._session.oldest is not None

    def add_connection(self, silence: float) -> None:
        """One more must come up. If none does, the channel has been down for `silence` by now."""
        self._connections += 1
        self._silence = max(self._silence, silence - self._down)
        if self.state is State.UP:
            self._enter(State.CONNECTING)

    def remove_connection(self) -> None:
        """Only while UP. The rest are replaced, since they can be closed only together."""
        self._connections -= 1
        self.address_accepts()

    def connected(self) -> None:
        self._connected += 1

    def authenticated(self) -> None:
        self._authenticated += 1
        if self.state is State.CONNECTING and self._authenticated >= self._connections:
            self._enter(State.UP)
            if self._was_up:
                self._actions.restored(self._down)
            self._was_up, self._since_probe = True, None
            self._closed = self._refusals = 0
            self._silence = self._stalled = 0.0

    def closed(self, is_heartbeat: bool) -> None:
        self._closed += 1
        self._was_up |= self._authenticated > 0  # it may have carried frames before all were up
        # Silence closes the heartbeat connection alone. Anything else was done to us just now.
        by_silence = is_heartbeat and self._closed == 1 and self.state is State.UP
        self._silence = _SILENCE_BEFORE_CLOSE * self._timeout if by_silence else 0.0
        self.failed("its connection closed or its heartbeat stopped")

    def failed(self, trouble: str) -> None:
        if self.state in (State.UP, State.CONNECTING):
            self._trouble = trouble
            self._enter(State.PAUSED)

    def credentials_refused(self) -> None:
        if self.state is State.CONNECTING:
            self._refusals += 1
            self.failed("the handshake failed")
            if self._refusals >= _MAX_REFUSALS:
                self._actions.lost("another process has its address", is_certain=True)

    def address_accepts(self) -> None:
        self._connected = self._authenticated = 0
        self._enter(State.CONNECTING)
        self._actions.reconnect()

    def address_refuses(self) -> None:
        self._actions.lost(
            "its connection closed, and nothing listens at its address"
            if self._was_up
            else "it cannot be reached: nothing listens at its address",
            is_certain=True,
        )

    def address_fails(self, trouble: str) -> None:
        self._trouble = trouble
        self._enter(State.PAUSED)

    def answered(self) -> None:
        self._since_probe, self._was_answered = None, True

    def tick(self, seconds: float) -> None:
        self._in_state += seconds
        if self.state is State.UP:
            self._watch_progress(seconds)
            return
        self._down += seconds
        patience = _ATTEMPT_PATIENCE * self._timeout
        is_overdue = self.outage >= self._timeout and self._in_state >= _FIRST_PAUSE_SECONDS
        if is_overdue and self._actions.is_confirmed(self.outage):
            self._actions.lost(f"it cannot be reached for {self._timeout:g} s: {self._trouble}")
        elif self.state is State.PAUSED:
            if self._in_state >= self._pause:
                self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
                self._enter(State.CHECKING)
                self._actions.check_address()
        elif self._in_state >= patience or (
            # libzmq reports nothing if it has no descriptor for a connection.
            self._in_state >= _CONNECT_SECONDS
            and (self.state is State.CHECKING or self._connected < self._connections)
        ):
            self._enter(State.CHECKING)
            self._actions.check_address()

    def _watch_progress(self, seconds: float) -> None:
        session, was_answered, self._was_answered = self._session, self._was_answered, False
        patience = max(_STALL_PATIENCE * self._timeout, _LEAST_STALL_SECONDS)
        oldest = session.oldest  # once, since any thread may read an acknowledgement
        moved = oldest is None or session.acknowledged != self._acknowledged
        if moved or self._in_state >= patience:  # or else it may be breaking again and again
            self._down, self._pause = 0.0, _FIRST_PAUSE_SECONDS
        if moved or oldest is None:
            self._acknowledged, self._stalled, self._stalls = session.acknowledged, 0.0, 0
            return
        self._stalled += seconds * was_answered
        if self._stalled >= patience * 2**self._stalls * max(1, oldest.size / _STALL_BYTES):
            self._stalls += 1
            if self._stalls < _MAX_STALLS:
                self.failed("its connection stalled")
            else:
                self._actions.lost(
                    f"{_MAX_STALLS} connections in a row carried small messages but stalled on "
                    "data; the likely cause is a mismatched MTU on the path"
                )
        elif self._since_probe is None or self._since_probe >= self._timeout:
            self._since_probe = 0.0
            self._actions.probe()
        else:
            self._since_probe += seconds
