"""Services in real groups. test_service_table.py has the protocol under random schedules."""

import asyncio
import os
import signal

import pool_tasks as tasks
import pytest
from groups import Member, form, local_url
from support import eventually

import rpcfast as rpc
from rpcfast import monitor
from rpcfast._services.api import list_services


def kill(worker):
    count = len(rpc.get_worker_infos())
    os.kill(rpc.rpc_sync(worker, os.getpid), signal.SIGKILL)
    eventually(lambda: len(rpc.get_worker_infos()) < count)


class TestOnOneGroup:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def group(cls, base_options):
        options = rpc.Options(**base_options, init_method=local_url(), secret="of this test")
        with rpc.LocalCluster(2, options):
            yield options

    def test_status_lists_it(self, group):
        service = rpc.start_service("shown", dict, on=2, restarts=3)
        (shown,) = monitor.status(group.init_method, secret=group.secret, timeout=30)["services"]
        service.stop()
        assert (shown["name"], shown["owner"], shown["restarts"]) == ("shown", "worker2", 0)

    def test_a_first_call_is_like_any_other(self, tmp_path):
        services = [rpc.start_service(name, tasks.Counter) for name in "abc"]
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

    def test_an_interrupt_reaches_a_first_call_that_has_only_just_been_sent(self, tmp_path):
        async def relay(service):
            call = service.rpc_async().sleep(tmp_path / "began")
            call.add_done_callback(lambda _: (tmp_path / "ended").touch())
            # The loop is held up, so this task hears of the sending and the interrupt at once.
            loop = asyncio.get_running_loop()
            loop.call_soon(eventually, lambda: "_cancel" in repr(loop._ready))
            await call

        service = rpc.start_service("relayed", tasks.Counter, on=1)
        outer = rpc.rpc_async(2, relay, (service,))
        eventually((tmp_path / "began").exists)
        outer.interrupt()
        assert isinstance(outer.exception(), rpc.CallCancelled)
        eventually((tmp_path / "ended").exists)
        service.stop()

    def test_stopping_releases_the_object(self, tmp_path):
        service = rpc.start_service("s", tasks.Counter, on=1, restarts=1)
        service.rpc_async().on_release(tmp_path / "released").wait()
        assert rpc.rpc_sync(2, tasks.add_by_handle, (service,)) == 1
        service.stop()
        eventually((tmp_path / "released").exists)

    def test_every_worker_reaches_it_by_name_or_handle(self):
        early = rpc.rpc_async(2, tasks.add_by_name, ("größe [1]",))
        service = rpc.start_service("größe [1]", tasks.Counter, kwargs={"start": 10}, on=1)
        assert early.wait() == 11
        assert rpc.rpc_sync(1, tasks.add_by_handle, (service,)) == 12
        assert service.rpc_async().add(2).wait() == 14
        assert service.remote().add().to_here() == 15
        assert list(service.stream(ahead=2).count(3)) == [15, 16, 17]
        assert service.owner().name == "worker1"
        assert rpc.lookup("größe [1]") == service
        service.stop()

    def test_a_name_is_taken_until_its_service_stops(self):
        first = rpc.start_service("name", tasks.Counter)
        with pytest.raises(ValueError, match="'name' is in use"):
            rpc.start_service("name", tasks.Counter)
        assert first.rpc_sync().add() == 1
        first.stop()
        first.stop()
        with pytest.raises(TimeoutError, match="No service 'name'"):
            rpc.lookup("name", timeout=0.01)
        second = rpc.start_service("name", tasks.Counter, (5,), on=0)
        assert second.rpc_sync().add() == 6
        with pytest.raises(rpc.RpcError, match="'name' has"):
            first.rpc_sync().add()
        assert "'name' has" in str(first.rpc_async().add().exception())
        second.stop()
        assert list_services() == []

    @pytest.mark.logs_errors("is in use")
    def test_of_workers_that_start_one_name_at_once_one_wins(self):
        for _ in range(10):
            arguments = "contested", tasks.Counter
            calls = [rpc.rpc_async(n, rpc.start_service, arguments, {"on": n}) for n in range(3)]
            errors = sorted(type(call.exception()).__name__ for call in calls)
            assert errors == ["NoneType", "ValueError", "ValueError"]
            rpc.lookup("contested").stop()

    @pytest.mark.logs_errors("no weights")
    def test_a_factory_that_raises_frees_the_name(self):
        with pytest.raises(OSError, match="no weights"):
            rpc.start_service("model", tasks.fail, (OSError("no weights"),), restarts=3)
        rpc.start_service("model", dict).stop()

    def test_services_spread_over_the_other_workers(self):
        services = [rpc.start_service(name, dict) for name in "ab"]
        assert {service.owner().id for service in services} == {1, 2}
        for service in services:
            service.stop()

    def test_bad_arguments_are_named(self):
        cases = [
            ((5, dict), {}, TypeError, "must be a str"),
            (("", dict), {}, ValueError, "1 to 1000"),
            (("x", 5), {}, TypeError, "factory"),
            (("x", dict, "ab"), {}, TypeError, "args"),
            (("x", dict), {"restarts": -1}, ValueError, "restarts"),
            (("x", dict), {"on": "nobody"}, rpc.RpcError, "Unknown worker"),
            (("x", id, [rpc.RRef(1)]), {"restarts": 1}, ValueError, "RRef"),
        ]
        for args, kwargs, error, text in cases:
            with pytest.raises(error, match=text):
                rpc.start_service(*args, **kwargs)


def test_calls_in_flight_fail_and_later_ones_wait_in_order(cluster, tmp_path):
    cluster(2)
    gate = tmp_path / "gate"
    gate.touch()
    diary = rpc.start_service("diary", tasks.Diary, (gate,), on=1, restarts=1)
    counter = rpc.start_service("counter", tasks.Counter, on=1, restarts=1)
    plain = rpc.start_service("plain", tasks.Counter, on=1)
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
    listed = {each.pop("name"): each for each in list_services()}
    running = {"owner": "worker2", "restarts": 1, "max_restarts": 1, "state": "running"}
    assert (listed["diary"], listed["plain"]["state"]) == (running, "lost")
    kill(2)
    with pytest.raises(rpc.WorkerLost, match="restarts are used up"):
        diary.rpc_sync().write("late")
    assert rpc.start_service("diary", tasks.Counter).rpc_sync().add() == 1


@pytest.mark.logs_errors("checkpoint is damaged")
def test_a_factory_that_keeps_failing_uses_up_the_restarts(cluster, tmp_path):
    cluster(1)
    service = rpc.start_service("s", tasks.counter_unless, (tmp_path / "bad",), restarts=2)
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
    late("recipes = rpc._services.host.current_host().recipes ;; None")
    eventually(lambda: late("len(recipes)"))
    owner.kill()
    late.sees("late")
    assert late("service.rpc_sync().get('pid')") == late.pid
