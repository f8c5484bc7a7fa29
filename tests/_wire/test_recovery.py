"""A link's session and its recovery, on a simulated path that resets, stalls and goes down."""

import random
from collections import deque
from functools import partial

import pytest

from rpcfast._wire.recovery import Recovery, State
from rpcfast._wire.session import CLASSES, Retained, Session

TIMEOUT, STEP = 30.0, 0.025


class Frame(Retained):
    pass


class Path:
    """One direction of a link. It is the Recovery's actions, the network and the receiver."""

    def __init__(self, seed=0):
        self.chance = random.Random(seed)
        self.sender, self.receiver = Session(), Session()
        self.recovery = Recovery(self.sender, 2, TIMEOUT, self)
        self.connections = [deque()]  # by epoch; old ones may still deliver what they hold
        self.events = deque([self.recovery.connected, self.recovery.authenticated] * 2)
        self.is_cut = self.is_down = self.is_dead = self.swallows = self.holds_gil = False
        self.has_bad_mtu = self.is_probed = False
        self.delivered, self.time, self.restorations, self.loss = [], 0.0, 0, None

    def send(self):
        frame = Frame()
        self.sender.retain(frame, self.sender.number(), 100, 0)
        self._transmit(frame)

    def _transmit(self, frame):
        if not (self.is_cut or self.swallows or self.has_bad_mtu):
            self.connections[-1].append(frame.sequence)

    def reset(self):
        if not self.is_cut:
            self.is_cut, self.is_probed = True, False
            for _ in range(self.chance.randint(0, len(self.connections[-1]))):
                self.connections[-1].pop()
            for is_heartbeat in self.chance.sample([True, False], self.chance.randint(1, 2)):
                self.events.append(partial(self.recovery.closed, is_heartbeat))

    def step(self):
        self.time += STEP
        while self.events and not self.loss and self.chance.random() < 0.8:
            self.events.popleft()()
        if not self.holds_gil:
            self._receive()
        if not self.loss:
            self.recovery.tick(STEP)

    def _receive(self):
        for epoch, connection in enumerate(self.connections):
            while connection and self.chance.random() < 0.6:
                sequence = connection.popleft()
                if self.receiver.admits(epoch):
                    assert self.receiver.classify(sequence) != CLASSES["early"]
                    if self.receiver.classify(sequence) == CLASSES["next"]:
                        self.receiver.accept()
                        self.delivered.append(sequence)
        if self.is_probed and not self.is_cut and not self.loss:
            self.is_probed = False
            self.sender.acknowledge(self.receiver.received, 0)
            self.recovery.answered()

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            if not self.loss:
                self.step()
        return self

    def check_address(self):
        if self.is_dead:
            self.recovery.address_refuses()
        elif not self.is_down:
            self.recovery.address_accepts()

    def reconnect(self):
        self.connections.append(deque())
        self.is_cut = self.swallows = False
        self.events.extend([self.recovery.connected, self.recovery.authenticated] * 2)
        for frame in self.sender.retained():
            self._transmit(frame)

    def probe(self):
        self.is_probed = True

    def restored(self, seconds):
        self.restorations += 1

    def is_confirmed(self, seconds):
        return True

    def lost(self, reason, is_certain=False):
        assert self.loss is None
        self.loss, self.is_certain = reason, is_certain

    def is_whole(self):
        everything = list(range(1, self.sender.sent + 1))
        return not self.loss and self.delivered == everything and not self.sender.retained_bytes


def test_two_resets_at_every_pair_of_points():
    for first in range(20):
        for second in range(first, 20):
            path = Path(first * 20 + second)
            for step in range(20):
                path.send()
                if step in (first, second):
                    path.reset()
                path.step()
            assert path.run(3).is_whole(), (first, second)


@pytest.mark.timeout(900)  # for --long
def test_random_resets_stalls_and_outages(long):
    for seed in range(3000 if long else 30):
        path = Path(seed)
        for _ in range(15):
            for _ in range(path.chance.randrange(10)):
                path.send()
                path.run(STEP * path.chance.randrange(2))
            fault = path.chance.randrange(4)
            if fault == 0:
                path.swallows = True
                path.send()
                path.run(10)
            elif fault == 1:
                path.is_down = True
                path.reset()
                path.run(path.chance.uniform(0, 15)).is_down = False
                path.run(3)
            else:
                path.reset()
        assert path.run(5).is_whole(), seed
        assert path.recovery.state is State.UP


def test_a_refusal_is_proof_within_a_second():
    path = Path().run(1)
    path.is_dead = True
    path.reset()
    assert "nothing listens" in path.run(1).loss
    assert path.is_certain


def test_another_incarnation_is_proof():
    path = Path().run(1)
    path.reconnect = lambda: path.events.append(path.recovery.credentials_refused)
    path.reset()
    assert "another process" in path.run(1).loss


def test_an_outage_is_a_loss_only_after_the_timeout():
    path = Path().run(1)
    path.is_down = True
    path.recovery.closed(is_heartbeat=False)
    assert path.run(TIMEOUT - 0.5).loss is None
    assert "cannot be reached for 30 s" in path.run(1).loss
    assert not path.is_certain


def test_connections_that_all_stall_name_the_mtu():
    path = Path().run(1)
    path.has_bad_mtu = True
    path.send()
    assert "MTU" in path.run(2 * TIMEOUT).loss
    assert path.restorations == 2


def test_a_peer_that_holds_the_gil_is_never_lost():
    path = Path().run(1)
    path.holds_gil = True
    path.send()
    path.run(10 * TIMEOUT).holds_gil = False
    assert path.run(1).is_whole()
    assert path.restorations == 0


def test_an_acknowledgement_of_what_was_never_sent_is_refused():
    with pytest.raises(ValueError, match="before it was sent"):
        Session().acknowledge(1, 0)


@pytest.mark.parametrize("delay", [0.001, 0.02, 0.1])
def test_the_window_grows_to_fill_a_long_fast_path(delay):
    session, rate, time, busy_until, arrivals = Session(), 1e9, 1.0, 0.0, deque()
    for _ in range(2000):
        while session.retained_bytes < session.window:
            size = session.chunk_bytes
            session.retain(Frame(), session.number(), size, time)
            busy_until = max(busy_until, time) + size / rate
            arrivals.append((busy_until + delay, session.sent))
        time, sequence = arrivals.popleft()
        session.acknowledge(sequence, time)
    assert rate * delay <= session.window <= min(128 << 20, 3 * rate * delay + (6 << 20))
