"""`rpcfast worker -n N --restarts R`."""

import os
import signal
import sys

from groups import Member, local_url
from support import eventually, is_running


def workers(launch, *words, **env):
    return launch.command(sys.executable, "-m", "rpcfast", "worker", *words, env=env)


def test_they_serve_come_back_and_finish_their_calls(launch):
    url, words = local_url(), ("-n", 2, "--restarts", 1, "--name", "node")
    command = workers(launch, "--join", url, *words, RPCFAST_HEARTBEAT_TIMEOUT=2)
    command.expect("node-0, node-1 are serving")
    refused = workers(launch, "--join", url, "--restarts", 9, RPCFAST_SECRET="wrong")
    driver = Member(launch)
    driver.join(url, "driver", heartbeat_timeout=2).result()
    # Now, or it could take the port that the frozen worker leaves, and found a group of its own.
    assert "secret" in refused.finish(4) and "Restart" not in refused.output

    def pid(name):
        return driver(f"rpc.rpc_sync({name!r}, __import__('os').getpid)")

    os.kill(first := pid("node-1"), signal.SIGSTOP)
    command.expect("Restart 1 of 1 follows")
    command.expect("node-1 is serving again")
    pids = pid("node-0"), pid("node-1")
    assert first not in pids

    held = "rpc.rpc_sync, ('driver', support.wait_event, ('go', 'began'))"
    driver(f"call = rpc.rpc_async('node-0', {held}) ;; support.wait_event('began')")
    os.killpg(command.pid, signal.SIGTERM)  # as systemd does
    command.expect("node-0 is finishing")
    assert driver("support.set_event('go') ;; call.wait()") is None
    command.finish()
    eventually(lambda: not any(map(is_running, pids)))
