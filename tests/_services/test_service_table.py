"""Agreement and leases in a seeded simulation with time. `--long` runs many more seeds.

Each member has a clock with a rate of its own. Members crash, leave, join and freeze, and paths are
cut in one direction or both. How soon a member gives up on another is random too, since no rule may
depend on that.
"""

import heapq
import itertools
import random
from functools import partial

import pytest

from rpcfast._services.agreement import Agreement
from rpcfast._services.table import LOST, RUNNING, Entry, Loss, Planner, encode

pytestmark = pytest.mark.timeout(1800)  # for --long
LEASE = 10
LEFT, DEAD, SUSPECTED = "left", "dead", "suspected"


class Node:
    """What a worker gives its Agreement, and an owner that builds what the table says."""

    def __init__(self, world, uid, members, causes):
        self.world, self.uid, self.causes = world, uid, dict(causes)
        self.rate, self.offset = world.chance.uniform(0.95, 1.05), world.chance.uniform(0, 1000)
        self.fate, self.thaws_at, self.backlog = None, 0, []
        self.instances = {}  # by (replica, recipe): None until it is built
        self.silent_since = {}
        self.agreement = Agreement(uid, world.by_seniority(members), LEASE, self)

    def now(self):
        return self.offset + self.rate * self.world.time

    def after(self, seconds, function):
        self.world.after(seconds / self.rate + 1e-9, partial(self.do, function))

    def send(self, uid, *message):
        self.world.send(self, self.world.nodes[uid], message)

    def is_dead(self, uid):
        return self.causes.get(uid) in (DEAD, LEFT)

    def loss_of(self, uid):
        return Loss("it is gone", self.causes.get(uid) == LEFT)

    def workers(self):
        return {uid: f"w{uid}" for uid in self.members}

    @property
    def members(self):
        return self.agreement.members

    def is_running(self):
        return self.fate is None and self.thaws_at <= self.world.time

    def do(self, function=None):
        self.backlog += filter(None, [function])
        while self.backlog and self.is_running():
            self.backlog.pop(0)()

    def receive(self, sender, message):
        if sender in self.members:
            self.agreement.receive(sender, *message)

    def lose(self, uid, cause):
        if self.causes.get(uid, SUSPECTED) == SUSPECTED and self.causes.get(uid) != cause:
            self.causes[uid] = cause
            self.agreement.members_changed(tuple(each for each in self.members if each != uid))

    def own_replicas(self):
        entries = self.agreement.entries.values()
        return [(entry, it) for entry in entries for it in entry.replicas if it.owner == self.uid]

    def changed(self, _names):
        wanted = [(e, it, recipe) for e, it in self.own_replicas() for recipe in e.recipes()]
        known = self.instances
        self.instances = {(it.id, recipe): known.get((it.id, recipe)) for _, it, recipe in wanted}
        for entry, replica, recipe in wanted:
            if (replica.id, recipe) not in known:
                self.after(self.world.chance.random(), partial(self.build, entry, replica, recipe))

    def build(self, entry, replica, recipe):
        if (replica.id, recipe) not in self.instances:
            return
        about = entry.name, entry.id, replica.id, recipe
        if not self.agreement.lease.left():
            self.after(2, partial(self.build, entry, replica, recipe))
        elif self.world.chance.random() < self.world.factories_fail:
            self.agreement.request(("failed", *about, "it raised"), int)
        else:
            self.world.newest[entry.name, replica.number] = self.uid, replica.id
            self.instances[replica.id, recipe] = True
            self.agreement.request(("built", *about), int)

    def serving(self):
        """The replicas at which a call could start now, also if this node is just thawing."""
        if self.fate or not self.agreement.lease.left():
            return []
        return [(e, it) for e, it in self.own_replicas() if self.instances[it.id, e.recipe]]


class World:
    def __init__(self, seed, size):
        self.seed, self.chance, self.time = seed, random.Random(seed), 0
        self.events, self.order, self.ids = [], itertools.count(), itertools.count(1000, 1000)
        self.nodes, self.cuts, self.arrivals, self.held_up = {}, set(), {}, {}
        self.seniority = {uid: uid for uid in range(size)}
        self.newest, self.unanswered, self.factories_fail, self.messages = {}, set(), 0, 0
        self.patience = self.chance.choice([0.2, 1, 1, 2]) * LEASE
        for uid in range(size):
            self.nodes[uid] = Node(self, uid, range(size), {})
        self.watch()

    def by_seniority(self, members):
        return tuple(sorted(members, key=lambda uid: (self.seniority[uid], uid)))

    def living(self):
        return [node for node in self.nodes.values() if node.fate is None]

    def after(self, seconds, function):
        heapq.heappush(self.events, (self.time + seconds, next(self.order), function))

    def run(self, seconds):
        end = self.time + seconds
        while self.events[0][0] <= end:
            self.time, _, function = heapq.heappop(self.events)
            newest = dict(self.newest)
            function()
            if self.newest != newest or function == self.watch:
                self.check()
        self.time = end

    def check(self):
        for node in self.nodes.values():
            for entry, replica in node.serving():
                newest = self.newest[entry.name, replica.number]
                assert newest == (node.uid, replica.id), f"a second instance, in seed {self.seed}"

    def send(self, source, target, message):
        self.messages += 1
        path = source.uid, target.uid
        if target.uid not in source.members:
            return
        if path in self.cuts:  # a link resumes where it broke off
            self.held_up.setdefault(path, []).append(message)
            return
        delay = self.chance.choice([0.01, 0.01, 0.05, 0.5]) * self.chance.random()
        self.arrivals[path] = arrival = max(self.arrivals.get(path, 0), self.time + delay) + 1e-6
        deliver = partial(target.do, partial(target.receive, source.uid, message))
        self.after(arrival - self.time, deliver)

    def reaches(self, node, other):
        return not self.cuts & {(node.uid, other.uid), (other.uid, node.uid)}

    def watch(self):
        """Members notice deaths and silence, and pass on what they know."""
        self.after(1, self.watch)
        for node in self.nodes.values():
            for other in map(self.nodes.get, node.members if node.is_running() else ()):
                if other is not node and self.chance.random() < 0.6:
                    self.look(node, other)

    def look(self, node, other):
        if self.reaches(node, other) and other.fate:
            node.lose(other.uid, other.fate)
        elif self.reaches(node, other) and other.is_running() and node.uid in other.members:
            node.silent_since.pop(other.uid, None)
            for uid, cause in other.causes.items():
                node.lose(uid, cause)
        elif self.time - node.silent_since.setdefault(other.uid, self.time) > self.patience:
            node.lose(other.uid, SUSPECTED)

    def freeze(self, node, seconds):
        node.thaws_at = max(node.thaws_at, self.time + seconds)
        self.after(seconds + 1e-6, node.do)

    def split(self, side):
        for one, other in itertools.product(side, self.nodes.keys() - set(side)):
            self.cuts |= {(one, other), (other, one)}

    def heal(self):
        self.cuts, held_up, self.held_up = set(), self.held_up, {}
        for (source, target), messages in held_up.items():
            for message in messages if self.nodes[source].fate is None else ():
                self.send(self.nodes[source], self.nodes[target], message)

    def join(self, sponsor):
        """As in a real group, it starts with one member's view, once all have heard of it."""
        members = [self.nodes[uid] for uid in sponsor.members]
        if all(it.is_running() and self.reaches(sponsor, it) for it in members) and all(
            sponsor.uid in it.members for it in members
        ):
            uid = len(self.nodes)
            self.seniority[uid] = self.chance.choice([uid, uid, -uid])  # a restarted rank 0 leads
            self.nodes[uid] = Node(self, uid, [*sponsor.members, uid], sponsor.causes)
            self.cuts |= {(uid, b) for a, b in self.cuts if a == sponsor.uid}
            self.cuts |= {(a, uid) for a, b in self.cuts if b == sponsor.uid}
            for member in members:
                member.agreement.members_changed(self.by_seniority([*member.members, uid]))

    def request(self, node, *command):
        self.unanswered.add(ticket := (node, next(self.ids)))
        node.do(partial(node.agreement.request, command, partial(self.unanswered.remove, ticket)))

    def start(self, node, name, on=None, replicas=1, restarts=999):
        service = next(self.ids) * 1000
        wanted = Entry(name, service, node.uid, node.uid, service, (), max_restarts=restarts)
        self.request(node, "start", name, encode(wanted), replicas, on)

    def use(self):
        node, name = self.chance.choice(self.living()), self.chance.choice("ab")
        entry = node.agreement.entries.get(name)
        if not node.agreement.version:
            return
        if entry is None or entry.state == LOST:
            count, restarts = self.chance.choice([1, 2]), self.chance.choice([0, 2, 999])
            self.start(node, name, None, count, restarts)
        elif self.chance.random() < 0.3:
            self.request(node, "stop", name, entry.id)
        else:
            self.request(node, "update", name, entry.id, next(self.ids), node.uid)

    def owners(self, name):
        return [n.uid for n in self.nodes.values() for e, _ in n.serving() if e.name == name]


def started(seed, size, on=None):
    world = World(seed, size)
    world.start(world.nodes[0], "s", world.chance.randrange(size) if on is None else on)
    world.run(LEASE)
    assert len(world.owners("s")) == 1
    return world


def disturb(world, faults):
    chance = world.chance
    for _ in range(14):
        node, other = chance.choice(world.living()), chance.choice(world.living())
        match chance.choice(["use", "join", *faults]):
            case "use":
                world.use()
            case "join" if len(world.living()) < 6:
                world.join(node)
            case "end" if sum(bool(each.agreement.version) for each in world.living()) > 1:
                node.fate = chance.choice([DEAD, DEAD, LEFT]) if node.is_running() else DEAD
            case "freeze":
                world.freeze(node, chance.choice([0.3, 0.9, 1.5, 4]) * LEASE)
            case "split":
                world.split({node.uid, other.uid})
            case "cut" if node is not other:
                world.cuts.add((node.uid, other.uid))
            case "heal":
                world.heal()
            # A supervisor kills the workers that it has lost. It has started all that there are.
            case "reap" if node.is_running() and len(world.nodes) == len(
                {*node.members, *node.causes}
            ):
                for lost in map(world.nodes.get, list(node.causes)):
                    if world.reaches(node, lost):
                        lost.fate = lost.fate or DEAD
                        node.lose(lost.uid, lost.fate)
        world.run(chance.choice([0, 0.02, 0.3, 2, LEASE, 2 * LEASE]) * chance.random())


def test_there_is_never_a_second_instance(long):
    moved = 0
    for seed in range(20_000 if long else 150):
        world = started(seed, 2 + seed % 4)
        world.factories_fail, first = 0.1, world.owners("s")
        disturb(world, ["end", "freeze", "split", "cut", "heal", "heal", "reap"])
        world.run(3 * LEASE)
        moved += world.owners("s") not in ([], first)
    assert moved > 20


def test_certain_deaths_never_stop_a_service_and_all_agree_in_the_end(long):
    for seed in range(10_000 if long else 60):
        world = started(seed, 2 + seed % 4)
        disturb(world, ["end", "use"])
        world.run(2 * LEASE)
        living = world.living()
        assert len(world.owners("s")) == 1, seed
        assert not [node for node, _ in world.unanswered if node in living], seed
        assert all(node.agreement.entries == living[0].agreement.entries for node in living), seed
        for entry in living[0].agreement.entries.values():
            assert entry.state in (RUNNING, LOST), seed
            assert (entry.staged, entry.running()) == (None, list(entry.replicas)), seed


@pytest.mark.parametrize(
    ("size", "side", "winners"),
    [(2, {0}, {0}), (3, {0}, {1, 2}), (4, {0, 3}, {0, 3}), (5, {0, 1}, {2, 3, 4})],
)
def test_a_split_leaves_the_service_to_the_majority_or_the_senior_half(size, side, winners):
    for owner in range(size):
        world = started(owner, size, owner)
        world.split(side)
        world.run(6 * LEASE)
        (serving,) = world.owners("s")
        assert serving in winners
        assert {uid for uid, n in world.nodes.items() if not n.agreement.is_cut_off} == winners


def test_a_name_is_started_on_one_side_of_a_split_even_if_it_is_the_first():
    world = World(0, 3)
    world.split({0})
    world.run(4 * LEASE)
    for _ in range(3):
        world.join(world.nodes[0])
    world.start(world.nodes[0], "s")
    world.start(world.nodes[2], "s")
    world.run(2 * LEASE)
    assert world.owners("s") == [1]


def test_a_certain_death_needs_no_wait_down_to_the_last_survivor():
    world = started(0, 5, 1)
    while len(world.living()) > 1:
        (owner,) = world.owners("s")
        world.nodes[owner].fate = DEAD
        for node in world.living():
            node.lose(owner, DEAD)
        world.run(LEASE / 3)
    assert world.owners("s") == [0]


def test_silent_losses_do_not_add_up_to_a_majority():
    world = started(0, 3)
    for _ in range(5):
        world.freeze(world.nodes[world.owners("s")[0]], 1e9)
        world.run(5 * LEASE)
        world.join(next(node for node in world.living() if node.is_running()))
        world.run(LEASE)
    assert len(world.owners("s")) == 1


def test_an_owner_that_slept_through_its_successors_life_does_not_go_on():
    world = started(0, 3, 0)
    world.freeze(world.nodes[0], 6 * LEASE)
    world.run(5 * LEASE)
    assert world.owners("s") != [0]
    world.nodes[1].fate = world.nodes[2].fate = DEAD
    world.run(4 * LEASE)
    assert world.owners("s") == []
    assert world.nodes[0].agreement.is_cut_off


def test_a_member_that_has_killed_all_its_frozen_workers_goes_on():
    world = started(0, 3, 1)
    for uid in 1, 2:
        world.freeze(world.nodes[uid], 1e9)
    world.run(4 * LEASE)
    for uid in 1, 2:
        world.nodes[uid].fate = DEAD
        world.nodes[0].lose(uid, DEAD)
    world.run(LEASE / 3)
    assert world.owners("s") == [0]


def test_an_idle_member_talks_only_to_the_leader_and_only_once_there_is_a_service():
    world = World(0, 20)
    world.run(LEASE)
    assert world.messages == 0
    world = started(0, 20)
    world.messages = 0
    world.run(LEASE)
    assert world.messages < 20 * 4 * 11


class TestDecisions:
    def table(self, workers=3, replicas=2, **settings):
        self.entries, self.workers = {}, {uid: f"w{uid}" for uid in range(workers)}
        self.obey("start", "s", encode(Entry("s", 100, 0, 0, 7, (), **settings)), replicas, None)
        return self.build(7)

    def obey(self, *command):
        self.entries |= Planner(self.entries, self.workers).obey(*command)
        assert Planner(self.entries, self.workers).obey(*command) == {}, "it may come twice"
        return self.entries["s"]

    def build(self, recipe):
        for replica in self.entries["s"].replicas:
            self.obey("built", "s", 100, replica.id, recipe)
        return self.entries["s"]

    def lose(self, lost, is_clean=False):
        del self.workers[lost]
        loss_of = {lost: Loss("it is gone", is_clean)}.get
        self.entries |= Planner(self.entries, self.workers).recover(loss_of)
        return self.entries["s"]

    def owners(self):
        return [replica.owner for replica in self.entries["s"].replicas]

    def test_replicas_spread_and_spare_the_starter(self):
        assert self.table(replicas=3).state == RUNNING
        assert self.owners() == [1, 2, 1]

    def test_a_bound_service_waits_for_one_of_its_workers(self):
        self.table(replicas=1, workers=3, max_restarts=1)
        self.entries["s"] = self.entries["s"]._replace(workers=("w1",))
        assert self.lose(1).state == RUNNING
        assert self.owners() == [None]
        self.workers[9] = "w1"
        self.lose(2)
        assert self.owners() == [9]

    def test_a_clean_leave_costs_no_restart(self):
        self.table(replicas=1)
        assert self.lose(1, is_clean=True).restarts == 0
        assert self.owners() == [2]
        assert self.lose(2).state == LOST

    def test_the_other_replicas_go_on_when_no_restart_is_left(self):
        self.table()
        assert self.lose(1).state == RUNNING
        assert self.owners() == [2]

    def test_an_update_takes_all_replicas_or_none(self):
        first, second = self.table().replicas
        self.obey("update", "s", 100, 8, 0)
        assert self.obey("built", "s", 100, first.id, 8).recipe == 7
        entry = self.obey("failed", "s", 100, second.id, 8, "it raised")
        assert (entry.recipes(), entry.failure, len(entry.running())) == ([7], (8, 2), 2)
        self.obey("update", "s", 100, 9, 0)
        assert self.build(9).recipes() == [9]

    def test_an_update_that_kills_its_worker_is_given_up(self):
        self.table(replicas=1, max_restarts=5)
        self.obey("update", "s", 100, 8, 0)
        assert self.lose(1).recipes() == [7]
