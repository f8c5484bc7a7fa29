"""Hosts for a test: network namespaces on a bridge, with no way out to any other network."""

import contextlib
import os
import shutil
import subprocess

import pytest


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def run(*command, text=None):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Hosts:
    """Host i has the addresses 10.77.0.(i+1) and fd77::(i+1), on eth0."""

    def __init__(self, prefix):
        self._prefix = prefix

    def on(self, host):
        """The words that run a command on a host."""
        return "ip", "netns", "exec", f"{self._prefix}{host}"

    def filter(self, host, rules):
        require("nft")
        run(*self.on(host), "nft", "-f", "-", text=rules)


@contextlib.contextmanager
def network(count):
    require("ip")
    prefix = f"rpcfast-{os.urandom(4).hex()}-"
    with contextlib.ExitStack() as stack:
        for name in "switch", *range(count):
            made = subprocess.run(["ip", "netns", "add", f"{prefix}{name}"], capture_output=True)
            if made.returncode:
                pytest.skip(f"network namespaces are not permitted: {made.stderr.decode().strip()}")
            stack.callback(run, "ip", "netns", "delete", f"{prefix}{name}")
        switch = ["link add br0 up type bridge"]
        for host in range(count):
            switch.append(f"link add p{host} type veth peer name eth0 netns {prefix}{host}")
            switch.append(f"link set p{host} master br0 up")
        run("ip", "-n", f"{prefix}switch", "-batch", "-", text="\n".join(switch) + "\n")
        for host in range(count):
            steps = f"addr add 10.77.0.{host + 1}/24 dev eth0\n"
            steps += f"addr add fd77::{host + 1}/64 dev eth0 nodad\n"
            steps += "link set lo up\nlink set eth0 up\n"
            run("ip", "-n", f"{prefix}{host}", "-batch", "-", text=steps)
        yield Hosts(prefix)
