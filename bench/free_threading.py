"""Times handlers that compute, under whichever Python runs this file, and prints that as JSON."""

import json
import subprocess
import sys

from timing import Clock

import rpcfast as rpc

TWO_HANDLERS = "Two handlers that compute in Python"
IN_TURN = "The same, one after the other"
BUSY_WORKER = "Call to a worker that computes in Python"
SMALL_CALL = "Small call"
STOP = []


def compute(count):
    total = 0
    for number in range(count):
        total += number & 3
    return total


def compute_until_stopped():
    while not STOP:
        compute(1000)


def stop():
    STOP.append(True)


def measure(clock):
    with rpc.LocalCluster(1) as (worker,):

        def at_once():
            calls = [rpc.rpc_async(worker, compute, (2_000_000,)) for _ in range(2)]
            return rpc.futures.wait_all(calls)

        def in_turn():
            return [rpc.rpc_sync(worker, compute, (2_000_000,)) for _ in range(2)]

        def small_call():
            return rpc.rpc_sync(worker, abs, (-7,))

        times = {
            TWO_HANDLERS: clock.median(at_once, [3_000_000] * 2, longer=3),
            IN_TURN: clock.median(in_turn, [3_000_000] * 2, longer=3),
            SMALL_CALL: clock.median(small_call, 7),
        }
        busy = rpc.rpc_async(worker, compute_until_stopped)
        # Without a pause, most calls would pass before the computing thread has the GIL again.
        times[BUSY_WORKER] = clock.median(small_call, 7, pause=1e-3)
        rpc.rpc_sync(worker, stop)
        busy.wait()
    return times


def under(python, clock):
    command = [python, __file__, str(clock.seconds), str(clock.fewest)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    print(json.dumps(measure(Clock(float(sys.argv[1]), int(sys.argv[2])))))
