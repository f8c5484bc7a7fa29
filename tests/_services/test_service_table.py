"""The table of services under random schedules. `--long` runs many more."""

import itertools
from functools import partial

import pytest
from simulator import Network

from rpcfast._services.table import (
    LOST,
    RESTARTING,
    RUNNING,
    STARTING,
    STOPPED,
    Record,
    ServiceTable,
)

pytestmark = pytest.mark.timeout(900)  # for --long
SIZE = 4
NAMES = "ab"


class Group:
    """Members that start, build and stop services, while others crash and join."""

    def __init__(self, seed):
        self.net = Network(seed, SIZE)
        self.ids = itertools.count(1)
        self.tables = {}
        self.joining = None
        self.unaware = []  # the members that have yet to hear of it
        self.unread = []  # what reaches it meanwhile
        self.instances = {}  # (member, name) -> the record, from the start of its build
        self.builds = []
        self.unanswered = set()
        self.known_to_all = {}  # by id, the services whose start has returned
        self.stopped = set()
        for node in range(SIZE):
            self.create(node, range(SIZE))

    def create(self, node, members):
        send, changed = partial(self.net.send, node), partial(self.changed, node)
        self.tables[node] = ServiceTable(node, members, send, changed, str)

    def changed(self, node, record):
        if record.owner != node:
            self.instances.pop((node, record.name), None)
            return
        others = [n for n, name in self.instances if name == record.name and n != node]
        assert not set(others) & set(self.net.alive), "a second instance"
        assert record.restarts <= record.max_restarts
        assert record.id not in self.stopped, "it came back after every member knew of its stop"
        self.instances[node, record.name] = record
        if record.state in (STARTING, RESTARTING):
            self.builds.append((node, record))

    def act(self):
        net, chance = self.net, self.net.chance
        node, name = (
            chance.choice([n for n in net.alive if n != self.joining]),
            chance.choice(NAMES),
        )
        table, roll = self.tables[node], chance.random()
        if roll < 0.4:
            wanted = Record(
                name, next(self.ids), chance.choice(net.alive), chance.choice([0, 1, 99])
            )
            self.unanswered.add((node, wanted.id))
            table.start(wanted, lambda _: self.unanswered.remove((node, wanted.id)))
        elif roll < 0.55 and (node, name) in self.instances:
            table.update(self.instances[node, name], state=STOPPED, owner=None)
        elif 0.55 < roll < 0.8 and len(net.alive) > 2:
            net.crash(node)
        elif roll > 0.85 and self.joining is None:
            self.joining, self.unaware = len(self.tables), list(net.alive)
            self.create(self.joining, [])
            net.alive.append(self.joining)

    def admit(self):
        """As in a real group, it starts with one member's view, once all have heard of it."""
        if not self.unaware:
            net, new, unread = self.net, self.joining, self.unread
            members = self.tables[net.chance.choice(net.alive[:-1])].members
            self.create(new, members)
            net.unnoticed += [(new, dead) for dead in members - set(net.alive)]
            self.joining, self.unread = None, []
            for source, message in unread:
                self.deliver(source, new, *message)
        elif (node := self.unaware.pop()) in self.net.alive:
            self.tables[node].members_changed(self.tables[node].members | {self.joining})

    def build(self):
        node, record = self.builds.pop(self.net.chance.randrange(len(self.builds)))
        if node in self.net.alive:
            fails = record.state == RESTARTING and self.net.chance.random() < 0.2
            self.tables[node].update(record, **({"owner": None} if fails else {"state": RUNNING}))

    def deliver(self, source, node, *message):
        if node == self.joining:
            self.unread.append((source, message))
        elif source in self.tables[node].members:
            self.tables[node].receive(source, *message)

    def notice(self, node, victim):
        if node != self.joining:
            self.tables[node].members_changed(self.tables[node].members - {victim})

    def step(self):
        roll = self.net.chance.random()
        if self.joining is not None and roll < 0.3:
            self.admit()
        elif self.builds and roll > 0.8:
            self.build()
        elif not self.net.step(self.deliver, self.notice):
            return bool(self.builds) or self.joining is not None
        self.note_common_knowledge()
        return True

    def note_common_knowledge(self):
        for name in NAMES:
            views = {self.tables[node].records.get(name) for node in self.net.alive}
            if len(views) == 1 and (record := views.pop()):
                if record.state == RUNNING:
                    self.known_to_all[name] = record
                elif record.state == STOPPED:
                    self.stopped.add(record.id)


def test_there_is_never_a_second_instance_and_all_agree_in_the_end(long):
    restarted = 0
    for seed in range(40_000 if long else 600):
        group = Group(seed)
        for _ in range(25):
            group.act()
            for _ in range(group.net.chance.choice([0, 1, 3, 10, 40])):
                group.step()
        steps = 0
        while group.step():
            steps += 1
            assert steps < 20_000, seed
        alive = group.net.alive
        assert not [each for each in group.unanswered if each[0] in alive], seed
        for name in NAMES:
            records = [group.tables[node].records.get(name) for node in alive]
            live = [record for record in records if record and not record.has_ended()]
            owners = [node for node in alive if (node, name) in group.instances]
            if live or owners:
                assert records == [group.instances[owners[0], name]] * len(alive), seed
                assert live[0].state == RUNNING, seed
                restarted += live[0].restarts > 0
            elif (known := group.known_to_all.get(name)) and known.max_restarts == 99:
                assert not any(r and r.id == known.id and r.state == LOST for r in records), seed
    assert restarted > 20


def test_after_a_split_each_side_has_one_instance(long):
    for seed in range(10_000 if long else 100):
        check_split(seed)


def check_split(seed):
    net, tables = Network(seed, SIZE), {}

    def changed(node, record):
        if record.owner == node and record.state != RUNNING:
            tables[node].update(record, state=RUNNING)

    def settle():
        while net.step(
            lambda source, to, *message: tables[to].receive(source, *message),
            lambda at, lost: tables[at].members_changed(tables[at].members - {lost}),
        ):
            pass

    for node in range(SIZE):
        send = partial(net.send, node)
        tables[node] = ServiceTable(node, range(SIZE), send, partial(changed, node), str)
    tables[net.chance.randrange(SIZE)].start(Record("s", 1, 0, 9), lambda _: None)
    settle()
    cut = net.chance.randrange(1, SIZE)
    sides = range(cut), range(cut, SIZE)
    for pair in itertools.product(*sides):
        net.unnoticed += [pair, pair[::-1]]
    settle()
    for side in sides:
        (record,) = {tables[node].records["s"] for node in side}
        assert (record.state, record.owner in side) == (RUNNING, True), seed


def test_whoever_asked_about_an_orphan_hears_of_its_owners_last_word():
    net = Network(0, 3)
    tables = [
        ServiceTable(node, range(3), partial(net.send, node), lambda _: None, str)
        for node in range(3)
    ]
    running = Record("s", 1, 1, 1, version=1, owner=0, state=RUNNING)
    stopped = running._replace(version=2, owner=None, state=STOPPED)
    for table in tables[1:]:
        table.receive(0, "record", tuple(running))
    tables[1].members_changed([1, 2])
    tables[2].receive(1, *net.channels[1, 2].popleft())
    tables[2].receive(0, "record", tuple(stopped))
    tables[1].receive(2, *net.channels[2, 1].popleft())
    assert tables[1].records["s"] == stopped
