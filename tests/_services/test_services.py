"""Services in real groups. test_service_table.py has the protocol under random schedules."""

import asyncio
import os
import re
import signal
import sys
import textwrap
import time
from collections import Counter

import psutil
import pytest
import service_objects as objects
from groups import Member, form, local_url
from support import TESTS, eventually, kill

import rpcfast as rpc
from rpcfast import monitor
from rpcfast._services.api import list_services


class TestOnOneGroup:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def group(cls, base_options):
        options = rpc.Options(**base_options, init_method=local_url(), secret="of this test")
        with rpc.LocalCluster(2, options):
            yield options

    @pytest.mark.parametrize("retries", [0, 1])
    def test_a_call_is_like_any_other(self, tmp_path, retries):
        services = [rpc.start_service(name, objects.Counter, retries=retries) for name in "abc"]
        call = services[0].rpc_async().sleep(tmp_path / "began")
        eventually((tmp_path / "began").exists)
        assert not call.cancel()
        call.interrupt()
        assert isinstance(call.exception(), rpc.CallCancelled)
        assert call.cancelled()

        async def use():
            with pytest.raises(AttributeError):
                await services[1].rpc_async().absent()
            return await services[2].rpc_async().add()

        assert asyncio.run(use()) == 1
        for service in services:
            service.stop()

    def test_an_interrupt_passes_through_a_handler_that_awaits_a_call(self, tmp_path):
        async def relay(service):
            call = service.rpc_async().sleep(tmp_path / "began")
            call.add_done_callback(lambda _: (tmp_path / "ended").touch())
            await call

        service = rpc.start_service("relayed", objects.Counter, on=1, retries=1)
        outer = rpc.rpc_async(2, relay, (service,))
        eventually((tmp_path / "began").exists)
        outer.interrupt()
        assert isinstance(outer.exception(), rpc.CallCancelled)
        eventually((tmp_path / "ended").exists)
        service.stop()

    def test_stopping_releases_the_object(self, tmp_path):
        service = rpc.start_service("s", objects.Counter, on=1, restarts=1)
        service.rpc_async().on_release(tmp_path / "released").wait()
        assert rpc.rpc_sync(2, objects.add_by_handle, (service,)) == 1
        service.stop()
        eventually((tmp_path / "released").exists)

    def test_every_worker_reaches_it_by_name_or_handle(self):
        early = rpc.rpc_async(2, objects.add_by_name, ("größe [1]",))
        service = rpc.start_service("größe [1]", objects.Counter, kwargs={"start": 10}, on=1)
        assert early.wait() == 11
        assert rpc.rpc_sync(1, objects.add_by_handle, (service,)) == 12
        assert service.rpc_async().add(2).wait() == 14
        assert service.remote().add().to_here() == 15
        assert list(service.stream(ahead=2).count(3)) == [15, 16, 17]
        assert service.owner().name == "worker1"
        assert rpc.lookup("größe [1]") == service
        service.stop()

    def test_a_name_is_taken_until_its_service_stops(self):
        first = rpc.start_service("name", objects.Counter)
        with pytest.raises(ValueError, match="'name' is in use"):
            rpc.start_service("name", objects.Counter)
        assert first.rpc_sync().add() == 1
        first.stop()
        first.stop()
        with pytest.raises(TimeoutError, match="No service 'name'"):
            rpc.lookup("name", timeout=0.01)
        second = rpc.start_service("name", objects.Counter, (5,), on=0)
        assert second.rpc_sync().add() == 6
        with pytest.raises(rpc.RpcError, match="'name' has"):
            first.rpc_sync().add()
        assert "'name' has" in str(first.rpc_async().add().exception())
        second.stop()
        assert list_services() == []

    @pytest.mark.logs_errors("is in use")
    def test_of_workers_that_start_one_name_at_once_one_wins(self):
        for _ in range(10):
            arguments = "contested", objects.Counter
            calls = [rpc.rpc_async(n, rpc.start_service, arguments, {"on": n}) for n in range(3)]
            errors = sorted(type(call.exception()).__name__ for call in calls)
            assert errors == ["NoneType", "ValueError", "ValueError"]
            rpc.lookup("contested").stop()

    @pytest.mark.logs_errors("no weights")
    def test_a_factory_that_raises_frees_the_name(self):
        with pytest.raises(OSError, match="no weights"):
            rpc.start_service("model", objects.fail, (OSError("no weights"),), restarts=3)
        rpc.start_service("model", dict).stop()

    def test_services_spread_over_the_other_workers(self):
        services = [rpc.start_service(name, dict) for name in "ab"]
        assert {service.owner().id for service in services} == {1, 2}
        for service in services:
            service.stop()

    def test_calls_go_to_the_least_busy_replica(self, tmp_path):
        service = rpc.start_service("s", objects.Counter, replicas=2)
        assert {each.id for each in service.owners()} == {1, 2}
        assert len({service.rpc_sync().pid() for _ in range(2)}) == 2
        shares = Counter(service.rpc_sync().pid() for _ in range(2000))
        assert min(shares.values()) > 500 and len(shares) == 2
        held = service.rpc_async().hold(tmp_path / "gate", tmp_path / "began")
        pids = {service.rpc_sync().pid() for _ in range(10)}
        (tmp_path / "gate").touch()
        assert len(pids) == 1
        assert held.wait() not in pids
        service.stop()

    def test_calls_that_were_made_before_a_stop_finish(self, tmp_path):
        service = rpc.start_service("s", objects.Diary)
        held = service.rpc_async().hold(tmp_path / "gate")
        call = service.rpc_async().write("last")
        service.stop()
        (tmp_path / "gate").touch()
        assert (held.exception(), call.wait()) == (None, ["last"])
        for use in service.owners, lambda: service.update(dict), service.rpc_sync().write:
            with pytest.raises(rpc.ServiceEnded):
                use()

    def test_a_stopped_service_starts_no_call_once_its_name_has_another(self, tmp_path):
        service = rpc.start_service("s", objects.Diary)
        held = service.rpc_async().hold(tmp_path / "gate", tmp_path / "began")
        call = service.rpc_async().write("late")
        eventually((tmp_path / "began").exists)
        service.stop()
        rpc.start_service("s", dict).stop()
        (tmp_path / "gate").touch()
        assert held.exception() is None
        assert isinstance(call.exception(), rpc.ServiceEnded)

    def test_an_update_keeps_order_and_lets_old_calls_and_streams_finish(self, tmp_path):
        log = tmp_path / "log"
        service = rpc.start_service("s", objects.Diary, (None, log), retries=1)
        stream = service.stream(ahead=1).count(5)
        assert next(stream) == 0
        calls = [service.rpc_async().hold(tmp_path / "gate"), service.rpc_async().write("old")]
        service.update(objects.Diary, kwargs={"log": log})
        new = service.rpc_async().write("new")
        assert isinstance(service.rpc_async(0.05).write("x").exception(), rpc.CallTimeout)
        (tmp_path / "gate").touch()
        assert (calls[1].wait(), new.wait(), list(stream)) == (["old"], ["new"], [1, 2, 3, 4])
        assert log.read_text().split() == ["old", "new"]
        service.stop()

    def test_an_update_releases_the_old_instance(self, tmp_path):
        service = rpc.start_service("s", objects.Counter, restarts=1)
        service.rpc_sync().on_release(tmp_path / "released")
        service.update(objects.Counter, (7,))
        assert service.rpc_sync().add() == 8
        eventually((tmp_path / "released").exists)
        service.stop()

    def test_an_update_that_fails_on_one_replica_changes_none(self):
        service = rpc.start_service("s", objects.Counter, (1,), replicas=2)
        with pytest.raises(OSError, match="not on worker2"):
            service.update(objects.counter_except_on, ("worker2",))
        assert [service.rpc_sync().add(0) for _ in range(4)] == [1] * 4
        service.stop()

    def test_an_update_that_is_interrupted_is_given_up(self, tmp_path):
        service = rpc.start_service("s", objects.Counter, (1,))
        with pytest.raises(KeyboardInterrupt):
            service.update(objects.interrupting, (os.getpid(), tmp_path / "gate"))
        eventually(lambda: list_services()[0]["state"] == "running")
        (tmp_path / "gate").touch()
        rpc.start_service("next", dict, on=service.owner()).stop()  # after the other factory
        assert service.rpc_sync().add() == 2
        service.stop()

    def test_an_rref_may_be_an_argument_if_there_are_no_restarts(self):
        service = rpc.start_service(
            "s", lambda start: objects.Counter(start.to_here()), [rpc.RRef(4)]
        )
        assert service.rpc_sync().add() == 5
        service.stop()

    def test_updates_that_come_at_once_all_succeed(self):
        service = rpc.start_service("s", objects.Counter, replicas=2)
        rpc.futures.wait_all(
            [rpc.rpc_async(n, service.update, (objects.Counter, (n + 1,))) for n in range(3)]
        )
        assert len({service.rpc_sync().add(0) for _ in range(4)} - {0}) == 1
        service.stop()

    def test_factories_on_one_worker_take_turns(self):
        calls = [
            rpc.rpc_async(n, rpc.start_service, (f"s{n}", objects.alone), {"on": 1})
            for n in range(3)
        ]
        for service in rpc.futures.wait_all(calls):
            service.stop()

    def test_a_factory_may_wait_for_a_service_on_its_own_worker(self, tmp_path):
        arguments = "outer", objects.after, ("inner", tmp_path / "began")
        outer = rpc.rpc_async(2, rpc.start_service, arguments, {"on": 1})
        eventually((tmp_path / "began").exists)
        inner = rpc.start_service("inner", objects.Counter, (4,), on=1)
        assert outer.wait().rpc_sync().add() == 6
        outer.wait().stop()
        inner.stop()

    def test_past_max_queued_calls_are_refused_and_counted(self, tmp_path, group):
        service = rpc.start_service("busy", objects.Diary, on=1, max_queued=2)
        calls = [service.rpc_async().hold(tmp_path / "gate")]
        calls += [service.rpc_async().write(n) for n in range(2)]
        with pytest.raises(rpc.Overloaded, match="'busy' refused write"):
            service.rpc_sync().write("refused")
        with pytest.raises(rpc.Overloaded):
            service.remote().write("refused").to_here()
        with pytest.raises(rpc.Overloaded):
            next(service.stream().count(1))
        where = {"url": group.init_method, "secret": group.secret, "timeout": 30}
        (shown,) = monitor.status(**where)["services"]
        figures = {"queued": 2, "running": 1, "served": 0, "refused": 3}
        assert shown["replicas"] == [
            {"replica": 0, "owner": "worker1", "state": "running"} | figures
        ]
        labels = 'replica="0",service="busy",worker="worker1"'
        assert f"rpcfast_service_calls_refused_total{{{labels}}} 3.0" in monitor.metrics(**where)
        (tmp_path / "gate").touch()
        assert rpc.futures.wait_all(calls)[-1] == [0, 1]
        service.stop()

    def test_a_refusal_needs_no_free_thread(self, tmp_path, group):
        service = rpc.start_service("s", objects.Counter, on=1, max_queued=1)
        calls = []
        for n in range(group.num_worker_threads):
            calls.append(service.rpc_async().hold(tmp_path / "gate", tmp_path / str(n)))
            eventually((tmp_path / str(n)).exists)
        calls.append(service.rpc_async().add())
        assert isinstance(service.rpc_async().add().exception(), rpc.Overloaded)
        (tmp_path / "gate").touch()
        assert rpc.futures.wait_all(calls)[-1] == 1
        service.stop()

    def test_items_that_wait_for_their_batch_count_as_queued(self):
        service = rpc.start_service("s", objects.Counter, max_queued=2)
        calls = [service.rpc_async().slow_batch(n) for n in range(2)]
        eventually(lambda: rpc.rpc_sync(service.owner(), objects.queued) == 2)
        assert isinstance(service.rpc_async().slow_batch(2).exception(), rpc.Overloaded)
        assert all(call.cancel() for call in calls)
        service.stop()

    def test_a_call_that_one_replica_refuses_goes_to_another(self, tmp_path):
        service = rpc.start_service("s", objects.Diary, replicas=2, max_queued=1)
        rpc.rpc_sync(1, objects.fill_one_replica, (service, tmp_path / "gate"))
        assert [len(service.rpc_sync().write(n)) for n in range(2)] == [1, 2]
        assert [len(service.rpc_async().write([n]).wait()) for n in range(2)] == [3, 4]
        (tmp_path / "gate").touch()
        service.stop()

    @pytest.mark.parametrize("error", [rpc.WorkerLost("mine"), rpc.Overloaded("mine")])
    def test_an_error_of_the_method_is_never_retried(self, error):
        service = rpc.start_service("s", objects.Counter, replicas=2, retries=3, max_queued=9)
        with pytest.raises(type(error), match="mine"):
            service.rpc_sync().add_and_raise(error)
        assert "mine" in str(service.rpc_async().add_and_raise(error).exception())
        assert sum(service.rpc_sync().add(0) for _ in range(2)) == 2
        service.stop()

    @pytest.mark.parametrize(
        ("args", "kwargs", "error", "text"),
        [
            ((5, dict), {}, TypeError, "must be a str"),
            (("", dict), {}, ValueError, "1 to 1000"),
            (("x", 5), {}, TypeError, "factory"),
            (("x", dict, "ab"), {}, TypeError, "args"),
            (("x", dict), {"restarts": -1}, ValueError, "restarts"),
            (("x", dict), {"replicas": 0}, ValueError, "replicas"),
            (("x", dict), {"replicas": 10**9}, ValueError, "at most 1000"),
            (("x", dict), {"retries": True}, TypeError, "retries"),
            (("x", dict), {"max_queued": 0}, ValueError, "max_queued"),
            (("x", dict), {"on": []}, ValueError, "at least one worker"),
            (("x", dict), {"on": "nobody"}, rpc.RpcError, "Unknown worker"),
        ],
    )
    def test_bad_arguments_are_named(self, args, kwargs, error, text):
        with pytest.raises(error, match=text):
            rpc.start_service(*args, **kwargs)

    def test_a_factory_that_is_kept_for_restarts_takes_no_rref(self):
        with pytest.raises(ValueError, match="RRef"):
            rpc.start_service("x", id, [rpc.RRef(1)], restarts=1)


def test_calls_in_flight_fail_and_later_ones_wait_in_order(cluster, tmp_path):
    cluster(2)
    gate = tmp_path / "gate"
    gate.touch()
    diary = rpc.start_service("diary", objects.Diary, (gate,), on=1, restarts=1)
    counter = rpc.start_service("counter", objects.Counter, on=1, restarts=1)
    plain = rpc.start_service("plain", objects.Counter, on=1)
    assert diary.rpc_sync().write("old") == ["old"]
    held = counter.rpc_async().hold(tmp_path / "never", tmp_path / "began")
    eventually((tmp_path / "began").exists)
    gate.unlink()
    kill(1)
    assert isinstance(held.exception(), rpc.WorkerLost)
    with pytest.raises(rpc.WorkerLost, match=r"'plain' is lost \(restarts=0\)"):
        plain.rpc_sync().add()
    with pytest.raises(rpc.CallTimeout, match="was not sent"):
        diary.rpc_sync(timeout=0.01).write("timed out")
    assert "was not sent" in str(diary.rpc_async(timeout=0.01).write("timed out").exception())
    assert diary.rpc_async().write("cancelled").cancel()
    entry = [0]
    calls = [diary.rpc_async().write(entry), *(diary.rpc_async().write(n) for n in range(1, 20))]
    entry.clear()
    gate.touch()
    assert calls[-1].wait() == [[0], *range(1, 20)]
    assert counter.rpc_sync().add() == 1
    listed = {
        each["name"]: (each["owner"], each["restarts"], each["state"]) for each in list_services()
    }
    assert (listed["diary"], listed["plain"]) == (("worker2", 1, "running"), (None, 0, "lost"))
    kill(2)
    with pytest.raises(rpc.WorkerLost, match="restarts are used up"):
        diary.rpc_sync().write("late")
    assert rpc.start_service("diary", objects.Counter).rpc_sync().add() == 1


def test_retried_calls_keep_their_order_and_their_arguments(cluster, tmp_path):
    cluster(2)
    gate = tmp_path / "gate"
    diary = rpc.start_service("diary", objects.Diary, on=1, restarts=1, retries=1)
    calls, entry = [diary.rpc_async().hold(gate, tmp_path / "began")], []
    eventually((tmp_path / "began").exists)
    for n in range(300):
        if n == 100:
            os.kill(rpc.rpc_sync(1, os.getpid), signal.SIGKILL)
            gate.touch()
        entry[:] = [n]
        calls.append(diary.rpc_async().write(entry))
        time.sleep(0.001 * (n > 100))  # so that some are made during the restart, and some after
    assert rpc.futures.wait_all(calls)[-1] == [[n] for n in range(300)]


def test_a_frozen_owner_is_killed_before_its_successor_is_built(cluster):
    cluster(1, heartbeat_timeout=1)
    pid = rpc.rpc_sync(1, os.getpid)
    service = rpc.start_service(
        "s", objects.counter_of_process, (pid,), on=1, restarts=1, retries=1
    )
    assert service.rpc_sync().add(0) == 1
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    assert service.rpc_sync().add(0) == 0


def test_an_event_loop_is_not_blocked_while_there_is_no_instance(cluster, tmp_path):
    cluster(2, max_pending_bytes=1 << 20)
    gate = tmp_path / "gate"
    gate.touch()
    diary = rpc.start_service("diary", objects.Diary, (gate,), on=1, restarts=1)
    limited = rpc.start_service("limited", objects.Diary, (gate,), on=1, restarts=1, max_queued=1)
    gate.unlink()
    kill(1)

    async def use():
        first = limited.rpc_async().write(1)
        with pytest.raises(rpc.Overloaded, match="1 calls wait"):
            await limited.rpc_async().write(2)
        with pytest.raises(rpc.Overloaded, match="an RRef needs its owner"):
            diary.remote().write(0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(diary.rpc_async().write("given up"), 0.01)
        stream, rref = diary.stream().count(2), rpc.RRef(5)
        calls = [diary.rpc_async().write(rref), diary.rpc_async().write(bytes(1 << 20))]
        with pytest.raises(rpc.Overloaded, match="max_pending_bytes"):
            await diary.rpc_async().write("too much")
        room = asyncio.ensure_future(rpc.wait_for_room(diary))
        await asyncio.sleep(0.01)
        assert not room.done()
        gate.touch()
        await room
        await rpc.wait_for_room(rref)
        assert [item async for item in stream] == [0, 1]
        return await first, len(await calls[-1])

    assert asyncio.run(use()) == ([1], 2)


def test_an_owner_that_leaves_hands_over_without_a_restart_or_a_failed_call(launch):
    url = local_url()
    caller, first, second = form([Member(launch) for _ in range(3)], url, elastic=True)
    caller("s = rpc.start_service('s', lambda: {'pid': os.getpid()}, on=['w1', 'w2']) ;; None")
    assert caller("s.rpc_sync().get('pid')") == first.pid
    caller.begin(f"support.eventually(lambda: s.rpc_sync().get('pid') == {second.pid})")
    first("rpc.shutdown()")
    assert caller.result()

    client = Member(launch)
    client(f"rpc.connect({url!r}) ;; s = rpc.lookup('s') ;; None")
    client("s.update(lambda: {'pid': -os.getpid()})")
    assert caller("s.rpc_sync().get('pid')") == -second.pid
    assert (
        "is a client"
        in client.begin("rpc.start_service('t', dict, on=rpc.get_worker_info())").error()
    )
    second.kill()
    assert "restarts=0" in eventually(
        lambda: "ServiceLost" in (text := client.begin("s.rpc_sync().get(1)").error()) and text
    )


@pytest.mark.logs_errors("checkpoint is damaged")
def test_a_factory_that_keeps_failing_uses_up_the_restarts(cluster, tmp_path):
    cluster(1)
    service = rpc.start_service("s", objects.counter_unless, (tmp_path / "bad",), restarts=2)
    (tmp_path / "bad").touch()
    kill(1)
    with pytest.raises(rpc.WorkerLost, match="checkpoint is damaged"):
        service.rpc_sync().add()


def test_a_service_outlives_its_starter_the_coordinator_and_all_who_saw_it_start(launch):
    url = local_url()
    starter, owner, late = (Member(launch) for _ in range(3))
    form([starter, owner], url, elastic=True)
    starter("rpc.start_service('s', lambda: {'pid': os.getpid()}, on='w1', restarts=1) ;; None")
    starter.kill()
    owner.sees("w1")
    owner.keeps_the_address()
    late.join(url, "late").result()
    assert late("service = rpc.lookup('s') ;; service.rpc_sync().get('pid')") == owner.pid
    late("recipes = rpc._services.owner.current_owner().recipes ;; None")
    eventually(lambda: late("[each.done() for each in recipes['s'].values()] == [True]"))
    owner.kill()
    late.sees("late")
    assert late("service.rpc_sync().get('pid')") == late.pid


def test_a_restart_has_the_code_of_the_last_update_though_its_author_has_left(launch):
    url = local_url()
    command = sys.executable, "-m", "rpcfast", "worker", "--join", url, "--name"
    for name in "w0", "w1":
        (owner := launch.command(*command, name)).expect(name)
    client = Member(launch)
    client(f"rpc.connect({url!r}) ;; None")
    deploy = """
        import sys
        import helper
        import rpcfast as rpc

        SCALE = int(sys.argv[2])

        class Model:
            def __init__(self):
                if SCALE == 3:
                    raise OSError("no weights")

            def answer(self):
                return SCALE, helper.version()

        if __name__ == "__main__":
            with rpc.connect(sys.argv[1]):
                if SCALE == 1:
                    rpc.start_service("s", Model, on="w1", restarts=1)
                else:
                    rpc.lookup("s").update(Model)
    """
    script = launch.folder / "deploy" / "deploy.py"
    script.parent.mkdir()
    script.write_text(textwrap.dedent(deploy))
    for version, status, answer in (1, 0, (1, "v")), (2, 0, (2, "vv")), (3, 1, (2, "vv")):
        script.with_name("helper.py").write_text(f"def version(): return {'v' * version!r}")
        launch.script(script, url, version).finish(status)
        assert client("rpc.lookup('s').rpc_sync().answer()") == answer
    owner.signal(signal.SIGKILL)
    client.sees("w0")
    assert client("rpc.lookup('s').rpc_sync().answer()") == (2, "vv")


def test_the_model_server_example(launch):
    output = launch.script(TESTS.parent / "examples" / "model_server.py").finish(seconds=90)
    assert re.search(r"^0 of \d+ requests failed", output, re.MULTILINE)
    assert output.count("version 2 in process") == 2
    assert "Traceback" not in output
