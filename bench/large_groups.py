"""Large groups on one machine, with default settings. Run as a script, this is one worker."""

import json
import os
import statistics
import subprocess
import sys
import time

import rpcfast as rpc


def work():
    rpc.init_rpc()
    ready = time.monotonic()
    calls = [rpc.rpc_async(each, os.getpid) for each in rpc.get_worker_infos()]
    reached = len(set(rpc.futures.wait_all(calls)))
    rpc.barrier()
    figures = {"ready": ready, "talked": time.monotonic(), "reached": reached}
    with open("/proc/self/statm") as file:
        figures["memory"] = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    figures |= {name: len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")}
    rpc.shutdown()
    print(json.dumps(figures))


def run_group(size):
    """Seconds for each stage, and the median worker's memory, descriptors and threads."""
    from rpcfast.cli._run import free_port  # which the workers need not load

    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    command, env, began = [sys.executable, __file__], os.environ | where, time.monotonic()
    workers = [
        subprocess.Popen(command, env=env | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(size)
    ]
    outputs = [worker.communicate()[0] for worker in workers]
    ended = time.monotonic()
    assert [worker.returncode for worker in workers] == [0] * size
    rows = [json.loads(output) for output in outputs]
    assert {row["reached"] for row in rows} == {size}
    ready, talked = (max(row[key] for row in rows) for key in ("ready", "talked"))
    usage = {key: statistics.median(row[key] for row in rows) for key in ("memory", "fd", "task")}
    return {"start": ready - began, "talk": talked - ready, "end": ended - talked, **usage}


if __name__ == "__main__":
    work()
