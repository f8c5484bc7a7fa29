"""The ledger, membership and shutdown under random schedules. `--long` runs 100 times as many."""

import itertools
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
from simulator import Network

from rpcfast._cluster.membership import Member as MemberRecord
from rpcfast._cluster.membership import Membership
from rpcfast._cluster.shutdown import GroupShutdown
from rpcfast._rref.ledger import MAKER, Ledger

pytestmark = pytest.mark.timeout(900)  # for --long
SIZE = 5


@pytest.fixture
def seeds(long):
    return range(40_000 if long else 400)


class References:
    """Workers that create, pass on, fetch and drop references, as the registry does."""

    def __init__(self, seed):
        self.net = Network(seed, SIZE)
        self.numbers = itertools.count()
        self.held = {node: {} for node in range(SIZE)}  # copy -> (owner, ref)
        self.pinned = Counter()
        self.questions = {node: {} for node in range(SIZE)}
        self.created, self.kept, self.freed = set(), set(), set()
        self.ledgers = [
            Ledger(
                partial(self.keep, node),
                partial(self.free, node),
                partial(self.ask, node),
                partial(self.members, node),
            )
            for node in range(SIZE)
        ]

    def keep(self, owner, ref):
        self.kept.add((owner, ref))

    def free(self, owner, ref):
        self.kept.remove((owner, ref))
        self.freed |= self.created & {(owner, ref)}

    def ask(self, owner, member, census, dead):
        self.net.send(owner, member, "census", census, dead)

    def members(self, node):
        return set(range(SIZE)) - self.net.known_dead[node]

    def act(self):
        net, chance = self.net, self.net.chance
        node, other = chance.choice(net.alive), chance.randrange(SIZE)
        action = chance.choice(["create", "pass", "pass", "pass", "fetch", "drop", "drop"])
        if action == "create":
            copy = node, next(self.numbers), node
            self.held[node][copy] = other, copy[:2]
            net.send(node, other, "create", copy)
        elif self.held[node]:
            copy, (owner, ref) = chance.choice(list(self.held[node].items()))
            if action == "pass":
                child = node, next(self.numbers), other
                net.send(node, other, "payload", owner, ref, child)
                net.send(node, owner, "change", ref, child, +1)
            elif action == "fetch":
                self.pinned[copy] += 1
                net.send(node, owner, "fetch", ref, copy)
            elif not self.pinned[copy]:
                self.drop(node, copy)

    def drop(self, node, copy):
        owner, ref = self.held[node].pop(copy)
        self.net.send(node, owner, "change", ref, copy, -1)

    def deliver(self, source, node, kind, *details):
        if kind == "create":
            self.created.add((node, details[0][:2]))
            self.ledgers[node].change(details[0][:2], details[0], +1)
        elif kind == "change":
            self.ledgers[node].change(*details)
        elif kind == "payload":
            self.held[node][details[2]] = details[:2]
        elif kind == "fetch":
            assert source not in self.net.alive or (node, details[0]) not in self.freed
            self.net.send(node, source, "fetched", details[1])
        elif kind == "fetched":
            self.pinned[details[0]] -= 1
        elif kind == "census":
            self.questions[node][source] = details
            self.answer(node)
        else:
            self.ledgers[node].answered(source, *details)

    def notice(self, node, victim):
        self.ledgers[node].worker_died(victim)
        self.answer(node)

    def answer(self, node):
        for owner, (census, dead) in list(self.questions[node].items()):
            if dead <= self.net.known_dead[node]:
                del self.questions[node][owner]
                held = self.held[node].items()
                copies = [(ref, f) for f, (o, ref) in held if o == owner and f[MAKER] in dead]
                self.net.send(node, owner, "answer", census, copies)

    def step(self):
        moved = self.net.step(self.deliver, self.notice)
        in_use = {key for node in self.net.alive for key in self.held[node].values()}
        assert not {key for key in in_use & self.freed if key[0] in self.net.alive}
        return moved


def test_the_ledger_frees_nothing_early_and_leaks_nothing(seeds):
    for seed in seeds:
        world = References(seed)
        net = world.net
        for _ in range(150):
            roll = net.chance.random()
            if roll < 0.015 and len(net.alive) > 2:
                net.crash(net.chance.choice(net.alive))
            elif roll < 0.5:
                world.act()
            else:
                world.step()
        while world.step():
            pass
        for node in net.alive:
            for copy in list(world.held[node]):
                world.drop(node, copy)
        while world.step():
            pass
        assert not [key for key in world.kept if key[0] in net.alive], seed


class Member:
    """Real membership and a real shutdown, over a stand-in for the agent."""

    def __init__(self, net, uid):
        self.net, self.uid = net, uid
        self.awaited, self.timers = Counter(), []
        self.running, self.deferred = [], []  # the callers of unanswered requests
        self.counts = [
            SimpleNamespace(uid=each, messages_sent=0, messages_received=0) for each in range(SIZE)
        ]
        records = [
            MemberRecord(each, f"w{each}", each, each, [], "", 0, "", []) for each in range(SIZE)
        ]
        send = partial(net.send, uid)
        self.membership = Membership(
            uid,
            records,
            lambda to, updates: send(to, "updates", updates),
            None,
            self.gone,
            lambda *_: None,
            None,
            False,
        )
        self.control = self
        self.shutdown = GroupShutdown(self, self.membership, send)

    def poll(self, condition):
        if not condition():
            self.timers.append((self.poll, condition))

    def gone(self, member, _reason, _cause):
        self.net.cut_off(self.uid, member.uid)
        for handlers in self.running, self.deferred:  # nobody waits for a lost worker's calls
            handlers[:] = [caller for caller in handlers if caller != member.uid]
        self.shutdown.members_changed()

    def is_idle(self):
        return not (self.running or any(self.awaited[uid] for uid in self.membership.live))

    def live_peers(self):
        return [self.counts[uid] for uid in self.membership.live]

    def post(self, target, kind):
        self.counts[target].messages_sent += 1
        self.net.send(self.uid, target, kind)

    def request(self):
        target = self.net.chance.choice(list(self.membership.live))
        self.awaited[target] += 1
        self.post(target, "request")

    def receive(self, source, kind, *details):
        if kind in ("request", "reply"):
            self.counts[source].messages_received += 1
        if kind == "request":
            self.net.chance.choice([self.running, self.deferred]).append(source)
        elif kind == "reply":
            self.awaited[source] -= 1
        elif kind == "updates":
            self.membership.learn(*details, source)
        else:
            getattr(self.shutdown, f"on_{kind}")(source, *details)

    def act(self, may_spawn):
        chance = self.net.chance
        handlers = chance.choice([self.running, self.deferred])
        if (handlers or not self.shutdown.begun) and may_spawn and chance.random() < 0.4:
            self.request()
        elif handlers and chance.random() < 0.5:
            self.post(handlers.pop(), "reply")
        elif not self.shutdown.begun:
            self.shutdown.begin()
        elif self.timers:
            function, *args = self.timers.pop()
            function(*args)


def test_a_group_ends_when_it_is_quiet_and_not_before(seeds):
    for seed in seeds:
        net = Network(seed, SIZE)
        members = [Member(net, uid) for uid in range(SIZE)]
        for turn in itertools.count():
            assert turn < 20_000, seed
            roll = net.chance.random()
            if roll < 0.006 and len(net.alive) > 1:
                net.crash(net.chance.choice([net.alive[0], net.chance.choice(net.alive)]))
            elif roll < 0.5:
                members[net.chance.choice(net.alive)].act(may_spawn=turn < 600)
            else:
                net.step(
                    lambda source, to, *message, m=members: m[to].receive(source, *message),
                    lambda node, victim, m=members: m[node].membership.remove(victim, "crashed"),
                )
            finished = next((m for m in members if m.shutdown.finished.done()), None)
            if finished:
                break
        group = finished.membership.live.keys()
        assert all(members[uid].shutdown.begun for uid in group), seed
        if group == set(net.alive):  # else one died unnoticed, after its last report
            assert not any(members[uid].running or members[uid].deferred for uid in group), seed
            between = [net.channels[pair] for pair in itertools.product(group, group)]
            assert not any(("request",) in channel for channel in between), seed


def test_survivors_agree_after_crashes_and_false_accusations(seeds):
    for seed in seeds:
        net = Network(seed, SIZE)
        members = [Member(net, uid) for uid in range(SIZE)]

        def step(net=net, members=members):
            return net.step(
                lambda source, to, *message: members[to].receive(source, *message),
                lambda node, victim: members[node].membership.remove(victim, "crashed"),
            )

        for _ in range(3):
            one, other = net.chance.sample(net.alive, 2)
            if net.chance.random() < 0.5:
                net.crash(one)
            else:
                members[one].membership.remove(other, "cut off")
            for _ in range(net.chance.randrange(6)):
                step()
        # Whoever is held lost by a live worker sees that worker's connection close in the end.
        for _ in range(SIZE):
            while step():
                pass
            for one, other in itertools.permutations(net.alive, 2):
                if one in members[other].membership.departed:
                    members[one].membership.remove(other, "it rejected us")
        views = {uid: set(members[uid].membership.live) for uid in net.alive}
        for uid, view in views.items():
            assert uid not in view or all(views[other] == view for other in view), seed
