"""Members of a group, as processes that a test steers line by line.

Run as a script, this is one such member: it evaluates each line of its input and prints the result.
"""

import ast
import os
import socket
import sys
from pathlib import Path

import support

import rpcfast as rpc


def local_url():
    return f"tcp://127.0.0.1:{support.free_port()}"


class Member:
    def __init__(self, launch, *prefix, env=None):
        self.process = launch.command(*prefix, sys.executable, __file__, env=env)
        self.pid = self.process.pid

    def begin(self, line):
        self.process.tell(line)
        return self

    def join(self, url, name=None, rank=-1, size=None, **options):
        options = {"init_method": url, **options}
        return self.begin(f"rpc.init_rpc({name!r}, None, {rank}, {size}, rpc.Options(**{options}))")

    def _outcome(self):
        return ast.literal_eval(self.process.expect("=> ").partition("=> ")[2])

    def result(self):
        succeeded, value = self._outcome()
        assert succeeded, value
        return value

    def error(self):
        succeeded, value = self._outcome()
        assert not succeeded, f"no error, but {value!r}"
        return value

    def __call__(self, line):
        return self.begin(line).result()

    def sees(self, *expected):
        support.eventually(lambda: self("names()") == sorted(expected))

    def keeps_the_address(self):
        """Wait until a worker that starts at the group's address will be led to this one."""
        rendezvous_host = "r = rpc._worker.lifecycle.current_worker()._rendezvous_host"
        support.eventually(lambda: self(f"{rendezvous_host} ;; bool(r._server or r._redirect)"))

    def reaches(self, name, other):
        assert self(f"rpc.rpc_sync({name!r}, os.getpid)") == other.pid

    def kill(self):
        self.process.popen.kill()
        self.process.popen.wait()


def form(members, url, elastic=False, **options):
    """Join the members as w0, w1 and so on; in an elastic group, one after another."""
    for rank, member in enumerate(members):
        if elastic:
            member.join(url, f"w{rank}", **options).result()
        else:
            member.join(url, f"w{rank}", rank, len(members), **options)
    for member in [] if elastic else members:
        member.result()
    return members


def everyone(members, line):
    return [member.result() for member in [member.begin(line) for member in members]]


def names():
    return sorted(worker.name for worker in rpc.get_worker_infos())


def listening():
    """The (address, port) of each TCP socket on which this process listens."""
    found = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        if Path(f"/dev/fd/{descriptor}").is_socket():
            with socket.socket(fileno=os.dup(descriptor)) as each:
                accepts = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if accepts and each.family != socket.AF_UNIX:
                    found.append(each.getsockname()[:2])
    return sorted(found)


def obey():
    scope = {"rpc": rpc, "os": os, "support": support, "names": names, "listening": listening}
    for line in sys.stdin:
        *statements, last = line.strip().split(" ;; ")
        try:
            exec("\n".join(statements), scope)
            outcome = True, eval(last, scope)
        except Exception as error:
            outcome = False, f"{type(error).__name__}: {error}"
        sys.stdout.write(f"=> {outcome!r}\n")


if __name__ == "__main__":
    obey()
