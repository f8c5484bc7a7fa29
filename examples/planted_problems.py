"""A job with a hang, a deadlock, a slow function and a leak, to practise finding them.

Start it, and run the commands that it prints in another terminal. Ctrl-C ends it.
docs/finding-a-problem.md goes through what they show.
"""

import argparse
import contextlib
import os
import secrets
import threading

import rpcfast as rpc


def wait_for_checkpoint():
    written = threading.Event()
    written.wait()  # the hang: nobody sets it


def restore():
    wait_for_checkpoint()


@rpc.functions.one_at_a_time
class Account:
    def __init__(self):
        self.balance = 100

    def deposit(self, amount):
        self.balance += amount

    def transfer(self, other, amount):
        rpc.barrier(["worker1", "worker2"])  # stands in for bad timing
        self.balance -= amount
        other.rpc_sync(timeout=0).deposit(amount)  # the deadlock: both wait, holding their own


def parse(lines):
    return [int(line.partition(",")[0]) for line in lines]


def drop_duplicates(keys):
    kept = []
    for key in keys:
        if key not in kept:  # the slow function: this should be a set
            kept.append(key)
    return kept


def ingest(count):
    lines = [f"{number * 7919 % 1500},reading" for number in range(count)]
    return len(drop_duplicates(parse(lines)))


def load_batch(megabytes):
    return b"x" * (megabytes * 1_000_000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at", default="tcp://127.0.0.1:29600", metavar="URL", help="its address")
    url = parser.parse_args().at
    # To be looked into, a LocalCluster needs an address and a secret that the commands can use.
    secret = os.environ.get("RPCFAST_SECRET") or secrets.token_hex(16)
    options = rpc.Options(init_method=url, secret=secret, rpc_timeout=0)
    with contextlib.suppress(KeyboardInterrupt), rpc.LocalCluster(3, options) as (one, two, three):
        calls = [rpc.rpc_async(one, restore)]
        a, b = rpc.remote(one, Account), rpc.remote(two, Account)
        calls += [a.rpc_async().transfer(b, 10), b.rpc_async().transfer(a, 20)]
        for call in calls:
            call.add_done_callback(lambda done: done.exception())  # they fail when the job ends
        history = [rpc.remote(two, load_batch, args=(10,)) for _ in range(20)]  # the leak
        history[-1].rpc_sync().find(b"x")
        print("Running. Try these:")
        if "RPCFAST_SECRET" not in os.environ:
            print(f"  export RPCFAST_SECRET={secret}")
        for command in "stacks", "status", "profile --stacks stacks.txt":
            print(f"  rpcfast {command} --join {url}", flush=True)
        while True:
            rpc.rpc_sync(three, ingest, args=(20_000,))


if __name__ == "__main__":
    main()
