"""Real membership and failure detection, for up to 1,000 workers on a simulated network."""

import random
from collections import Counter, deque

import pytest

from rpcfast._cluster.failure_detector import FailureDetector
from rpcfast._cluster.membership import Member, Membership

TIMEOUT, STEP = 30, 0.5
SILENCE = 0.3 * TIMEOUT


class Worker:
    """It stands in for the Group and for the links: a path that is cut keeps its messages."""

    def __init__(self, world, uid):
        self.world, self.uid, self.clock, self.pace = world, uid, 0.0, 1.0
        self.watched, self.awaited, self.unsent = set(), set(), {}
        self.down_since, self.silent_since = {}, {}
        send_updates = lambda to, updates: self.send(to, "updates", updates)  # noqa: E731
        ignore = lambda *_: None  # noqa: E731
        self.membership = Membership(
            uid, world.records, send_updates, ignore, self.gone, ignore, ignore, elastic=False
        )
        self.detector = FailureDetector(self.membership, TIMEOUT, self, self.send)
        self.detector.members_changed()
        self.has_changed = False

    def send(self, to, *message):
        self.world.messages[message[0]] += 1
        if self.world.reaches(self.uid, to) and to not in self.unsent:
            self.world.queue.append((self.uid, to, *message))
        else:
            self.unsent.setdefault(to, []).append(message)

    def receive(self, sender, kind, *details):
        if sender in self.membership.live and not self.membership.is_out:
            if kind == "updates":
                self.membership.learn(*details, sender)
            else:
                getattr(self.detector, f"on_{kind}")(sender, *details)

    def watch(self, uid, silence):
        self.watched.add(uid)
        if not self.world.reaches(self.uid, uid):
            self.down_since[uid] = self.clock - silence

    def unwatch(self, uid):
        if uid not in self.down_since:
            self.watched.discard(uid)
        return uid not in self.watched

    def gone(self, member, _reason, _cause):
        self.has_changed = True
        self.watched.discard(member.uid)
        self.awaited.discard(member.uid)
        for by_peer in self.down_since, self.unsent:
            by_peer.pop(member.uid, None)

    def tick(self):
        self.clock += STEP * self.pace
        if self.has_changed:
            self.has_changed = False
            self.detector.members_changed()
        for uid in [*self.watched, *self.unsent]:
            if self.world.reaches(self.uid, uid):
                self.down_since.pop(uid, None)
                self.world.queue += [(self.uid, uid, *each) for each in self.unsent.pop(uid, ())]
            elif uid in self.watched:
                self.down_since.setdefault(uid, self.clock)
        outages = {uid: self.clock - since for uid, since in self.down_since.items()}
        down = {uid: seconds for uid, seconds in outages.items() if seconds >= 0}
        self.detector.tick(self.clock, down, dict.fromkeys([*self.awaited, *self.unsent]))
        for uid, seconds in down.items():
            if seconds >= TIMEOUT and self.detector.confirms(uid, seconds):
                self.membership.remove(uid, "it cannot be reached")


class World:
    def __init__(self, size):
        self.records = [Member(uid, f"w{uid}", uid, uid, [], "", 0, "", []) for uid in range(size)]
        self.messages, self.queue, self.frozen = Counter(), deque(), set()
        self.is_cut = lambda one, other: False
        self.workers = [Worker(self, uid) for uid in range(size)]

    def reaches(self, one, other):
        return other not in self.frozen and not self.is_cut(one, other)

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            for worker in self.workers:
                if worker.uid not in self.frozen and not worker.membership.is_out:
                    worker.tick()
            while self.queue:
                sender, to, *message = self.queue.popleft()
                self.workers[to].receive(sender, *message)

    def lost(self, among):
        """Those whom each of these workers holds lost, which must be the same."""
        (view,) = {frozenset(self.workers[uid].membership.departed) for uid in among}
        return view


def test_the_messages_of_a_thousand_workers():
    """docs/deployment.md gives these counts."""
    world = World(1000)
    world.run(2)
    assert not world.messages
    assert {len(worker.watched) for worker in world.workers} == {2}
    world.frozen.add(500)
    world.run(TIMEOUT + 1)
    assert world.lost(set(range(1000)) - {500}) == {500}
    assert world.messages["updates"] <= 1000
    assert world.messages.total() < 1030
    world.messages.clear()
    world.workers[0].membership.add(Member(1000, "new", 1000, 1000, [], "", 0, "", []))
    world.queue.pop()  # the newcomer's own
    world.run(STEP)
    assert world.messages.total() == 999


def test_a_peer_that_keeps_us_waiting_is_watched_until_it_has_answered():
    world = World(20)
    worker = world.workers[3]
    worker.awaited.add(12)
    world.run(SILENCE + 2 * STEP)
    assert worker.watched == {4, 5, 12}
    worker.awaited.clear()
    world.run(TIMEOUT + 2 * STEP)
    assert worker.watched == {4, 5}


@pytest.mark.parametrize(("outage", "losses"), [(2.5 * TIMEOUT, 0), (3.5 * TIMEOUT, 1)])
def test_a_peer_that_others_reach_gets_three_timeouts(outage, losses):
    world = World(10)
    world.is_cut = lambda *pair: pair == (4, 5)
    world.run(outage)
    world.is_cut = lambda *pair: False
    world.run(TIMEOUT)
    assert len(world.lost([0, 1, 4, 9])) == losses


def test_a_starved_worker_accuses_nobody():
    world = World(10)
    world.workers[4].pace = 0.05
    world.is_cut = lambda one, other: one == 4
    world.run(10 * TIMEOUT)
    assert not world.lost(range(10))


@pytest.mark.parametrize("seed", range(6))
def test_each_side_of_a_split_loses_the_other(seed):
    chance, everyone = random.Random(seed), set(range(64))
    side = set(chance.sample(range(64), 4**seed % 61) if seed % 3 else range(8, 40))
    world = World(64)
    world.is_cut = lambda one, other: (one in side) != (other in side)
    world.run(1.25 * TIMEOUT)
    assert world.lost(side) == everyone - side
    assert world.lost(everyone - side) == side
