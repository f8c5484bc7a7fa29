"""Millions of mixed calls under an always-on profile. Fails if memory, threads or files grow."""

import argparse
import gc
import logging
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch

import rpcfast as rpc
from rpcfast.futures import wait_all
from rpcfast.profiler import profile, record_function

CHECKPOINTS = 10
GROWTH = {"memory in MB": 24, "threads": 8, "descriptors": 8, "RRefs": 200}


class Store:
    def put(self, value):
        with record_function("put"):
            self.value = value


def echo(value):
    return value


async def echo_later(value):
    return value


def fail(value):
    raise KeyError(value)


def usage():
    gc.collect()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "memory in MB": int(status["RssAnon"].split()[0]) // 1024,
        "threads": int(status["Threads"]),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "RRefs": rpc.debug_info()["num_owner_rrefs"] + rpc.debug_info()["num_user_rrefs"],
    }


def thousand_calls(here, there):
    small, large = torch.ones(64), np.ones(1 << 16)
    pending = [rpc.rpc_async(here, echo, (i,)) for i in range(900)]
    pending += [rpc.rpc_async(there, echo, (small,)) for _ in range(20)]
    pending += [rpc.rpc_async(there, echo_later, (i,)).then(lambda f: f.value()) for i in range(9)]
    wait_all(pending)
    for _ in range(10):
        store = rpc.remote(here, Store)
        store.rpc_sync().put(small)
        rpc.rpc_sync(there, rpc.RRef.to_here, (store,))
        rpc.rpc_sync(here, echo, (rpc.RRef(small),))
        rpc.rpc_sync(there, echo, ("text",))
    for _ in range(10):
        rpc.rpc_sync(here, echo, (large,))
    if not isinstance(rpc.rpc_async(there, fail, (1,)).exception(), KeyError):
        raise AssertionError("the error did not arrive")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000_000)
    rounds = max(1, parser.parse_args().calls // 1000 // CHECKPOINTS)
    history, start = [], time.monotonic()
    with rpc.LocalCluster(2) as workers, profile(aggregate=True, torch_ops=False):
        rpc.rpc_sync(workers[1], silence_warnings)
        for checkpoint in range(1, CHECKPOINTS + 1):
            for _ in range(rounds):
                thousand_calls(*workers)
            history.append([rpc.rpc_sync(rank, usage) for rank in range(3)])
            figures = {key: [each[key] for each in history[-1]] for key in GROWTH}
            print(f"{checkpoint * rounds * 1000:>11,} {time.monotonic() - start:4.0f} s", figures)
    grown = [
        f"{key} of rank {rank}: {first[key]} -> {last[key]}"
        for rank, (first, last) in enumerate(zip(history[0], history[-1], strict=True))
        for key, allowance in GROWTH.items()
        if last[key] - first[key] > allowance
    ]
    sys.exit("\n".join(grown) or None)


def silence_warnings():
    logging.getLogger("rpcfast").setLevel(logging.ERROR)


if __name__ == "__main__":
    main()
