"""A seeded network for the protocols that have no sockets of their own.

It gives what real links promise and no more: each channel is in order, a crash cuts each of the
victim's channels at a random place, and each survivor learns of it at a time of its own.
"""

import random
from collections import defaultdict, deque


class Network:
    def __init__(self, seed, size):
        self.chance = random.Random(seed)
        self.alive = list(range(size))
        self.channels = defaultdict(deque)
        self.known_dead = defaultdict(set)
        self.unnoticed = []

    def send(self, source, target, *message):
        if target in self.alive and target not in self.known_dead[source]:
            self.channels[source, target].append(message)

    def crash(self, victim):
        self.alive.remove(victim)
        for (source, target), channel in self.channels.items():
            keep = 0 if target == victim else self.chance.randint(0, len(channel))
            while victim in (source, target) and len(channel) > keep:
                channel.pop()
        self.unnoticed = [pair for pair in self.unnoticed if pair[0] != victim]
        self.unnoticed += [(survivor, victim) for survivor in self.alive]

    def cut_off(self, node, victim):
        self.known_dead[node].add(victim)
        self.channels[victim, node].clear()

    def step(self, deliver, notice):
        """Let one thing happen. False if nothing is left."""
        busy = [pair for pair, channel in self.channels.items() if channel]
        if not busy and not self.unnoticed:
            return False
        choice = self.chance.randrange(len(busy) + len(self.unnoticed))
        if choice < len(busy):
            source, target = busy[choice]
            message = self.channels[source, target].popleft()
            if source not in self.known_dead[target]:
                deliver(source, target, *message)
        else:
            node, victim = self.unnoticed.pop(choice - len(busy))
            self.cut_off(node, victim)
            notice(node, victim)
        return True
