"""Which work is timed on which contenders, and the ratio that each row should reach."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import free_threading
import path_scenarios
import peer_scenarios
import peers
import pool_scenarios
import service_scenarios
import slow_links
import torch_scenarios
from libraries import RPCFAST, RPCFAST_ENCRYPTED, RPCFAST_PLAIN, TORCH, TORCH_PLAIN

# A row fails below this share of its floor, since ratios on a shared host vary between runs.
MARGIN = 0.7


@dataclass
class Part:
    """The rows of one scenario. `floors` names those to show, with 0 for one that has no gate."""

    scenario: Callable
    contenders: dict[str, Any]  # by column
    floors: dict[str, float]
    suffix: str = ""
    floor_rivals: list[str] | None = None  # if the floors are not against every rival


@dataclass
class Table:
    """A row's ratio is the best time among `rivals`, divided by the time in the first column."""

    name: str
    own: list[str]
    rivals: list[str]
    parts: list[Part] = field(default_factory=list)
    needs_torch: bool = True


_ALONE, _POOL, _STREAMS = "ZeroMQ alone", "Process pool", "asyncio streams"
_PEERS = {
    "rpcfast": peers.local_cluster,
    _ALONE: peers.zeromq_alone,
    "Pipe": peers.pipe,
    "pyzmq": peers.pyzmq,
    "RPyC": peers.rpyc_service,
    _POOL: peers.process_pool,
}
_BOTH = {"rpcfast": RPCFAST, "torch": TORCH}


def _peers_but(*absent):
    return {name: each for name, each in _PEERS.items() if name not in absent}


def _beside_torch(name, *parts):
    return Table(name, ["rpcfast"], ["torch"], list(parts))


TABLES = [
    Table(
        "peers",
        ["rpcfast", _ALONE],
        ["Pipe", "pyzmq", "RPyC", _POOL, _STREAMS],
        [
            Part(
                peer_scenarios.one_server,
                _PEERS,
                {
                    "Small call": 2.5,
                    "32 KB array, echoed": 2.5,
                    "Ten dataclasses, echoed": 1.3,
                    "Call that computes for 100 µs": 1.1,
                    "Call that computes for 2 ms": 0.95,
                    "Small call after a 10 ms pause": 0,
                },
            ),
            Part(
                peer_scenarios.awaited,
                {**_peers_but("Pipe", "pyzmq", "RPyC", _POOL), _STREAMS: peers.asyncio_streams},
                {"`await` of an `async def` handler": 3.5},
            ),
            Part(
                peer_scenarios.busy_host,
                _PEERS,
                {"Small call on a busy host, mean": 1},
                floor_rivals=["pyzmq", "RPyC"],
            ),
            Part(
                peer_scenarios.four_servers,
                _peers_but("RPyC"),
                {"Four environments, one step": 1.2, "16 MB of weights to four workers": 10},
            ),
            Part(
                peer_scenarios.stream,
                _peers_but("RPyC", _POOL),
                {"Streamed item, `ahead=16`": 0, "Streamed item, `ahead=256`": 1},
            ),
            Part(
                peer_scenarios.pool,
                {"rpcfast": peers.executor, _POOL: peers.process_pool},
                {"Small task of `Executor.map`": 3},
            ),
        ],
        needs_torch=False,
    ),
    Table(
        "paths",
        ["rpcfast"],
        ["Pipe", "Socket", "gymnasium"],
        [
            Part(
                path_scenarios.cart_poles,
                {"rpcfast": "rpcfast", "gymnasium": "gymnasium"},
                {path_scenarios.CART_POLES: 1.1},
            ),
            Part(
                path_scenarios.values,
                {"rpcfast": peers.local_cluster, "Pipe": peers.pipe},
                dict.fromkeys([*path_scenarios.VALUES, *path_scenarios.FUNCTIONS], 2)
                | {"A numpy scalar": 8, path_scenarios.NOTEBOOK: 3, path_scenarios.LAMBDA: 0},
            ),
            Part(
                path_scenarios.small_tensor,
                {"rpcfast": peers.local_cluster, "Pipe": peers.pipe},
                {path_scenarios.TENSOR: 2},
            ),
            Part(
                path_scenarios.after_a_pause,
                {"rpcfast": peers.encrypted_tcp, "Socket": peers.bare_socket},
                # libzmq's two I/O threads alone take about as long as the socket's whole call.
                {path_scenarios.AFTER_A_PAUSE: 0.65},
            ),
        ],
        needs_torch=False,
    ),
    Table(
        "pools",
        ["rpcfast"],
        [_POOL, "`multiprocessing.Pool`", "loky"],
        [
            Part(
                pool_scenarios.one_task,
                {"rpcfast": peers.executor, _POOL: pool_scenarios.process_pool},
                {"One task, submitted and awaited": 4, "The same after a 10 ms pause": 1},
            ),
            Part(
                pool_scenarios.long_map,
                {
                    "rpcfast": peers.executor,
                    "`multiprocessing.Pool`": pool_scenarios.multiprocessing_pool,
                },
                {"`map` of 100,000 tiny tasks": 0.25},
            ),
            Part(
                pool_scenarios.map_in_a_group,
                {"rpcfast": pool_scenarios.executor_in_a_group, _POOL: pool_scenarios.process_pool},
                {"`map` of 3,000 tiny tasks on a group's workers": 3},
            ),
            Part(
                pool_scenarios.joblib_jobs,
                {"rpcfast": "rpcfast", "loky": "loky"},
                {"200 joblib jobs on one 100 MB array": 1},
            ),
        ],
        needs_torch=False,
    ),
    Table(
        "services",
        ["Service"],
        ["RRef"],
        [
            Part(
                service_scenarios.methods,
                {"Service": service_scenarios.two_replicas, "RRef": service_scenarios.one_rref},
                {
                    "Small call": 0.5,
                    "Small call, with `retries`": 0.5,
                    "1,000 calls in flight, each": 0.5,
                    "1,000 calls in flight, each, with `retries`": 0,
                },
            )
        ],
        needs_torch=False,
    ),
    _beside_torch(
        "torch",
        Part(
            torch_scenarios.one_host,
            _BOTH,
            {
                "Small call": 12,
                "Small call, 99th percentile": 2,
                "1,000 calls in flight, each": 15,
                "Method of an RRef": 10,
                "`remote` and `to_here`": 8,
                "Profiled call, `torch_ops=False`": 10,
                "Profiled call, with torch's operators": 7,
                "1 KB tensor, echoed": 3,
                "1 MB tensor": 2.5,
                "64 MB tensor": 6,
                "Training step": 2,
            },
        ),
        Part(
            torch_scenarios.over_tcp,
            {"rpcfast": RPCFAST_PLAIN, "torch": TORCH_PLAIN},
            {"Small call": 4, "64 MB tensor": 1.3},
            ", plain TCP",
        ),
        Part(
            torch_scenarios.over_tcp,
            {"rpcfast": RPCFAST_ENCRYPTED, "torch": TORCH_PLAIN},
            {"Small call": 3, "64 MB tensor": 1},
            ", encrypted TCP",
        ),
    ),
    Table(
        "delay",
        ["Encrypted", "Plain"],
        ["Bare socket"],
        [
            Part(
                slow_links.delayed,
                {"Encrypted": RPCFAST_ENCRYPTED, "Plain": RPCFAST_PLAIN, "Bare socket": None},
                {
                    "Small call, 1 ms each way": 0.8,
                    "Small call, 20 ms each way": 0.95,
                    "64 MB array, 1 ms each way": 0.4,
                    "64 MB array, 20 ms each way": 0.4,
                },
            )
        ],
    ),
    _beside_torch(
        "polling",
        Part(
            torch_scenarios.hard_pair,
            _BOTH,
            {
                "16 calling threads, each call": 1,
                "Processor time for a call every 10 ms": 1,
                "Call to a worker that computes in Python": 1,
                "1 ms of that worker's own work": 1,
            },
        ),
        Part(
            torch_scenarios.crowd,
            _BOTH,
            {"Five callers of one server, each call": 1, "Six workers in a ring, each call": 1},
        ),
        Part(
            torch_scenarios.one_core,
            _BOTH,
            {"Small call, on one core": 1, "Call that computes for 2 ms, on one core": 1},
        ),
    ),
    _beside_torch(
        "local",
        Part(
            torch_scenarios.futures,
            _BOTH,
            {"Future: make, set, wait": 10, "Future, with `then`": 8},
        ),
        Part(
            torch_scenarios.scopes,
            _BOTH,
            {
                "`record_function`, idle": 25,
                "`record_function`, recording": 15,
                "Ending a profile of 5,000 scopes, and `key_averages`": 50,
            },
        ),
        Part(
            torch_scenarios.private_scopes,
            _BOTH,
            {"`record_function`, idle": 1, "`record_function`, recording": 2},
            ", beside torch's private `_RecordFunctionFast`",
        ),
    ),
]

if python := os.environ.get("FREE_THREADED_PYTHON"):
    _BUILDS = {"Free-threaded": python, "With the GIL": sys.executable}
    _FLOORS = {
        free_threading.TWO_HANDLERS: 1.4,
        free_threading.IN_TURN: 0,
        free_threading.BUSY_WORKER: 10,
        free_threading.SMALL_CALL: 0.5,
    }
    _PART = Part(free_threading.under, _BUILDS, _FLOORS)
    TABLES.append(Table("threads", ["Free-threaded"], ["With the GIL"], [_PART], needs_torch=False))

# The README's rows: a table, a row, and a column with the words that name it.
HEADLINE = [
    ("paths", path_scenarios.CART_POLES, "rpcfast", None),
    ("pools", "One task, submitted and awaited", "rpcfast", "A pool's task, submitted and awaited"),
    ("pools", "`map` of 100,000 tiny tasks", "rpcfast", None),
    ("peers", "Streamed item, `ahead=256`", "rpcfast", "An item of a stream"),
    ("torch", "Training step", "rpcfast", None),
    ("peers", "16 MB of weights to four workers", "rpcfast", None),
    ("peers", "Small call", "rpcfast", "Small calls that follow each other at once"),
    ("peers", "Small call after a 10 ms pause", "rpcfast", None),
    ("peers", "Small call", _ALONE, "Small calls at once, through ZeroMQ alone"),
    ("torch", "64 MB tensor, encrypted TCP", "rpcfast", "64 MB tensor, encrypted (torch: plain)"),
]
