"""Workers that come, go and come back."""

import re
import signal

import pytest
from groups import Member, everyone, form, local_url
from hosts import network
from support import FREE_THREADED, is_running


@pytest.fixture(params=["tcp", "file"])
def url(request, tmp_path):
    return local_url() if request.param == "tcp" else f"file://{tmp_path}/group"


def test_workers_that_start_together_form_one_group(launch, url):
    members = [Member(launch).join(url) for _ in range(4)]
    for member in members:
        member.result()
    assert sorted(everyone(members, "rpc.get_worker_info().id")) == [0, 1, 2, 3]
    for member in members:
        member.sees("worker0", "worker1", "worker2", "worker3")
    everyone(members, "rpc.shutdown()")


def test_the_group_outlives_its_first_member(launch, url):
    first, second = form([Member(launch), Member(launch)], url, elastic=True)
    first("rpc.shutdown()")
    second.keeps_the_address()
    first.join(url, "later", 7).result()
    second.reaches(7, first)
    first.reaches("w1", second)
    first.sees("later", "w1")


def test_a_name_in_use_is_refused_and_a_default_name_avoids_it(launch):
    url, first, second = local_url(), Member(launch), Member(launch)
    first.join(url, "worker1").result()
    assert "duplicate name 'worker1'" in second.join(url, "worker1").error()
    second.join(url).result()
    first.sees("worker1", "worker2")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("elastic", [False, True])
def test_a_restarted_worker_gets_new_calls_only(launch, url, victim, elastic):
    members = form([Member(launch) for _ in range(3)], url, elastic)
    caller, name, again = members[2], f"w{victim}", Member(launch)
    assert caller(f"old = rpc.remote({name!r}, list, ('ab',)) ;; old.to_here()") == ["a", "b"]
    caller(f"call = rpc.rpc_async({name!r}, support.wait_event, ('never', 'began')) ;; 0")
    members[victim]("support.wait_event('began')")
    members[victim].kill()
    assert "WorkerLost" in caller.begin("call.wait()").error()
    again.join(url, name, *(() if elastic else (victim, 3))).result()
    caller.reaches(name, again)
    again.reaches("w2", caller)
    assert again("rpc.get_worker_info().id") == victim
    assert "WorkerLost" in caller.begin("old.to_here()").error()
    assert not again("support.is_set('began')")
    everyone([again, members[1 - victim], caller], "rpc.shutdown()")


def test_a_barrier_of_those_who_saw_a_loss_survives_the_leader_seeing_it_later(launch):
    leader, member, victim = form([Member(launch) for _ in range(3)], local_url(), elastic=True)
    member.reaches("w2", victim)
    # The leader takes in the member's arrival, and only then the loss.
    leader(
        "g = rpc._worker.lifecycle.current_worker().barriers ;; "
        "late, g.peer_lost = g.peer_lost, bool ;; "
        "lost = rpc._worker.lifecycle.current_agent().find('w2') ;; 0"
    )
    victim.kill()
    member.sees("w0", "w1")
    member.begin("sorted(rpc.all_gather(0))")
    leader.sees("w0", "w1")
    leader("support.eventually(lambda: bool(g._waiting)) ;; g._agent.control.ask(late, lost)")
    assert leader("sorted(rpc.all_gather(0))") == member.result() == ["w0", "w1"]


@pytest.mark.unsanitized
def test_workers_that_came_and_went_leave_little_behind(launch):
    url, server, visitor = local_url(), Member(launch), Member(launch)
    server("import rpcfast._cluster.tuning as t ;; t.DEPARTED_MEMBERS = 2 ;; 0")
    server.join(url, "server").result()
    server("import gc, tracemalloc ;; tracemalloc.start()")

    def memory_after(visits):
        for number in visits:
            visitor.join(url, f"v{number}").result()
            visitor("rpc.remote('server', list).to_here() ;; rpc.shutdown()")
        server.sees("server")
        # Pool threads come and go, and without the GIL each takes 64 KiB.
        others = "[tracemalloc.Filter(False, '*threading.py')]" if FREE_THREADED else "[]"
        kept = f"tracemalloc.take_snapshot().filter_traces({others})"
        return server(f"gc.collect() ;; sum(trace.size for trace in {kept}.traces)")

    before = memory_after(range(6))
    assert (memory_after(range(6, 46)) - before) / 40 < 1500
    # Each newcomer is sent the log, so one that grew would raise the peak of every heap on its way.
    assert server("len(rpc._worker.lifecycle.current_worker().group.membership.history())") < 8
    for forgotten in "'v0'", "1", "rpc.WorkerInfo('v0', 1)":
        assert re.match("WorkerLost.*'v0'", server.begin(f"rpc.rpc_sync({forgotten}, int)").error())
    visitor.join(url, "v0").result()
    server.reaches("v0", visitor)


def hold_the_gil(member, seconds):
    member.begin(
        f"import ctypes ;; os.write(1, b'holding\\n') and ctypes.PyDLL(None).sleep({seconds})"
    )
    member.process.expect("holding")


def test_a_replacement_waits_for_a_group_whose_members_are_all_frozen(launch, url):
    host, survivor = form([Member(launch), Member(launch)], url, elastic=True)
    again = Member(launch)
    survivor.process.signal(signal.SIGSTOP)
    host.kill()
    assert "an earlier group" in again.join(url, "w0", init_timeout=0.5).error()
    again.join(url, "w0")
    survivor.process.signal(signal.SIGCONT)
    again.result()
    again.sees("w0", "w1")


def test_a_replacement_waits_for_members_on_other_hosts_that_hold_the_gil(launch):
    with network(2) as hosts:
        url = "tcp://10.77.0.1:7000"
        host, survivor, again = (Member(launch, *hosts.on(each)) for each in (0, 1, 0))
        form([host, survivor], url, elastic=True)
        hold_the_gil(survivor, 3)
        host.kill()
        again.join(url, "w0").result()
        assert again("names()") == ["w0", "w1"]


def test_a_new_group_begins_once_the_last_member_has_died(launch, url, tmp_path):
    first, second = Member(launch), Member(launch)
    first.join(url, "w0").result()
    child = first("os.fork() or __import__('signal').pause()")
    first.kill()
    second.join(url, "w0").result()
    second("rpc.shutdown()")
    assert is_running(child)
    assert not list(tmp_path.glob("group*"))
