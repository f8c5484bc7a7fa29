"""Rank 0 asks every worker where it runs. The same file runs under each launcher.

Try it on one machine with `rpcfast run -n 4 roll_call.py`.
"""

import socket

import rpcfast as rpc

if __name__ == "__main__":
    rpc.init_rpc()
    if rpc.get_worker_info().id == 0:
        calls = {
            each.name: rpc.rpc_async(each, socket.gethostname) for each in rpc.get_worker_infos()
        }
        for name, call in calls.items():
            print(f"{name} is on {call.wait()}")
    rpc.shutdown()
