"""The paths that real programs take: everyday values, a notebook's code, and real environments."""

import dataclasses
import datetime
import enum
import functools
import pathlib
import typing

import numpy as np
from peer_scenarios import echo

import rpcfast as rpc


@dataclasses.dataclass
class Job:
    path: str
    tries: int

    def run(self, value):
        return value


class Point(typing.NamedTuple):
    x: float
    y: float


class Mode(enum.Enum):
    TRAIN = 1


def scale(value, factor=1):
    return value * factor


_SMALL = np.ones(4, np.float32)
VALUES = {
    "An `int`": 7,
    "A numpy scalar": np.int64(7),
    "A small array": _SMALL,
    "A tuple and a dict of those": (_SMALL, np.float64(1), False, {"lives": np.int64(3)}),
    "A dataclass": Job("a", 3),
    "A named tuple": Point(1.0, 2.0),
    "An enum": Mode.TRAIN,
    "A `datetime`": datetime.datetime(2020, 1, 2, 3),
    "A path": pathlib.Path("/data/a.txt"),
}
_CELL = "OFFSET = 0\ndef shift(x): return x + OFFSET\ndef task(x): return shift(x)"
FUNCTIONS = {
    "A `partial` with a keyword": functools.partial(scale, factor=1),
    "A bound method": Job("a", 3).run,
}
NOTEBOOK = "A notebook's function (pipe: an imported one)"
LAMBDA = "A notebook's closure (pipe: an imported function)"
TENSOR = "A small tensor"
AFTER_A_PAUSE = "An encrypted TCP call after a 1 ms pause (socket: plain)"
CART_POLES = "Eight CartPoles on eight workers, one step"


def values(contender, clock):
    cell = {"__name__": "__main__"}
    exec(_CELL + "\ndef closure(n): return lambda x: x + n", cell)
    with contender(1) as servers:
        call, times = servers.call, {}
        for label, value in VALUES.items():
            is_same = lambda back, value=value: repr(back) == repr(value)  # noqa: E731
            times[label] = clock.median(functools.partial(call, echo, value), is_same)
        sent = {NOTEBOOK: cell["task"], LAMBDA: cell["closure"](0)}
        sent = sent if hasattr(servers, "awaited") else dict.fromkeys(sent, echo)
        for label, function in (FUNCTIONS | sent).items():
            times[label] = clock.median(functools.partial(call, function, 7), 7)
    return times


def small_tensor(contender, clock):
    import torch

    tensor = torch.ones(4)
    with contender(1) as servers:
        return {TENSOR: clock.median(lambda: servers.call(echo, tensor), tensor.equal)}


def after_a_pause(contender, clock):
    with contender(1) as servers:
        return {AFTER_A_PAUSE: clock.median(lambda: servers.call(echo, 7), 7, longer=3, pause=1e-3)}


@rpc.functions.one_at_a_time
class Environment:
    """Like one of gymnasium's vector environments, it starts again after its last step."""

    def __init__(self):
        self.env, self.is_over = _cart_pole(), True

    def step(self, action):
        outcome = (
            (self.env.reset()[0], 0, False, False, {}) if self.is_over else self.env.step(action)
        )
        self.is_over = outcome[2] or outcome[3]
        return outcome


def _cart_pole():
    import gymnasium

    return gymnasium.make("CartPole-v1")


def cart_poles(library, clock):
    import gymnasium

    actions = np.zeros(8, int)
    if library == "gymnasium":
        vector = gymnasium.vector.AsyncVectorEnv([_cart_pole] * 8)
        vector.reset(seed=0)
        return {CART_POLES: clock.median(lambda: len(vector.step(actions)[0]), 8, longer=3)}

    def step():
        calls = [each.rpc_async().step(a) for each, a in zip(environments, actions, strict=True)]
        return len(np.stack([outcome[0] for outcome in rpc.futures.wait_all(calls)]))

    with rpc.LocalCluster(8) as workers:
        environments = [rpc.remote(worker, Environment) for worker in workers]
        return {CART_POLES: clock.median(step, 8, longer=3)}
