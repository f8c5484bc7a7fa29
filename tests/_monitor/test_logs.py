import logging
import threading

import pytest
from support import PATIENCE

import rpcfast as rpc
from rpcfast._monitor.tuning import QUEUED_RECORDS, RECORD_CHARACTERS

pytestmark = pytest.mark.usefixtures("workers")
log = logging.getLogger("job")


class Keeper(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records, self.may_go = [], threading.Event()
        self.may_go.set()

    def emit(self, record):
        assert self.may_go.wait(PATIENCE)
        self.records.append(record)

    def messages(self):
        return [record.getMessage() for record in self.records]


@pytest.fixture
def kept(monkeypatch):
    monkeypatch.setattr(log, "handlers", [handler := Keeper()])
    monkeypatch.setattr(log, "propagate", False)
    return handler


def say(*messages, level=logging.INFO):
    for message in messages:
        log.log(level, message)


def root_level():
    return int(logging.getLogger().level)


def test_records_come_in_order_with_their_worker_and_only_in_the_block(kept):
    with rpc.forward_logs():
        for rank in 1, 2:
            rpc.rpc_sync(rank, say, args=tuple(map(str, range(200))))
        rpc.rpc_sync(1, say, args=("too low",), kwargs={"level": logging.DEBUG})
    assert len(kept.records) == 400
    for name in "worker1", "worker2":
        own = [record for record in kept.records if record.worker == name]
        assert [int(record.getMessage()) for record in own] == list(range(200))
        assert {(each.name, each.levelname, each.funcName) for each in own} == {
            ("job", "INFO", "say")
        }
    assert rpc.rpc_sync(1, root_level) == logging.WARNING
    rpc.rpc_sync(1, say, args=("between",))
    with rpc.forward_logs():
        pass
    assert len(kept.records) == 400


def log_awkward_things():
    try:
        {}["absent"]
    except KeyError:
        log.warning("100%% of %s", "%s", exc_info=True, extra={"lock": threading.Lock(), "n": 3})
    changing = [1]
    log.info("%s", changing)
    changing.append(2)
    log.info("%d", "no number")
    log.info("x" * 10 * RECORD_CHARACTERS)


def test_tracebacks_and_values_that_do_not_pickle_or_format(kept):
    with rpc.forward_logs():
        rpc.rpc_sync(1, log_awkward_things)
    text = logging.Formatter().format(kept.records[0])
    assert text.startswith("100% of %s\nTraceback")
    assert "in log_awkward_things" in text and text.endswith("KeyError: 'absent'")
    assert "lock" in kept.records[0].lock and kept.records[0].n == 3
    _, captured, malformed, long = kept.messages()
    assert captured == "[1]"
    assert "no number" in malformed and "cannot be formatted" in malformed
    assert "characters left out" in long and len(long) < RECORD_CHARACTERS + 100


def flood(count):
    say(*["chatter"] * count)
    log.warning("the reason")


def test_a_flood_is_bounded_and_counted_and_holds_up_no_handler(kept, caplog):
    count = 2 * QUEUED_RECORDS
    kept.may_go.clear()
    with rpc.forward_logs() as block:
        rpc.rpc_sync(1, flood, args=(count,))
        assert not kept.records
        kept.may_go.set()
    assert block.dropped > 0 and len(kept.records) + block.dropped == count + 1
    assert kept.messages()[-1] == "the reason"
    assert "log records of 'worker1' were dropped" in caplog.text


def test_blocks_nest_and_each_record_comes_once(kept):
    with rpc.forward_logs(" info "):
        with rpc.forward_logs(logging.DEBUG):
            rpc.rpc_sync(1, say, args=("inner",), kwargs={"level": logging.DEBUG})
            rpc.rpc_sync(1, say, args=("both",))
        rpc.rpc_sync(1, say, args=("too low",), kwargs={"level": logging.DEBUG})
        rpc.rpc_sync(1, say, args=("outer",))
    assert kept.messages() == ["inner", "both", "outer"]


def forward_too():
    with rpc.forward_logs():
        rpc.rpc_sync(2, say, args=("once",))


def test_a_forwarded_record_is_not_forwarded_again(kept):
    with rpc.forward_logs():
        rpc.rpc_sync(1, forward_too)
    assert [(record.worker, record.msg) for record in kept.records] == [("worker2", "once")]


def handled_by_the_workers_own_handler():
    log.addHandler(handler := Keeper())
    log.info("below its level")
    log.warning("at its level")
    log.removeHandler(handler)
    return handler.messages()


def test_a_workers_own_handlers_get_what_they_got_before(kept):
    with rpc.forward_logs():
        assert rpc.rpc_sync(1, handled_by_the_workers_own_handler) == ["at its level"]
    assert kept.messages() == ["below its level", "at its level"]


def test_this_processs_levels_apply(kept, monkeypatch):
    def forwarded():
        kept.records.clear()
        with rpc.forward_logs():
            rpc.rpc_sync(1, say, args=("info",))
            rpc.rpc_sync(1, say, args=("error",), kwargs={"level": logging.ERROR})
        return kept.messages()

    assert forwarded() == ["info", "error"]
    for owner, setting, level in [
        (log, "level", logging.WARNING),
        (logging.root, "level", logging.ERROR),
        (logging.root.manager, "disable", logging.INFO),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, setting, level)
            assert forwarded() == ["error"]


def test_a_line_shows_once_where_both_processes_write_and_logging_is_restored(launch):
    program = """
        import logging, os, pathlib, rpcfast as rpc

        handlers = [logging.FileHandler(name) for name in ("both.log", f"{os.getpid()}.log")]
        logging.basicConfig(level=logging.INFO, handlers=[logging.StreamHandler(), *handlers])

        def is_stock():
            return logging.Logger.callHandlers.__module__ == "logging"

        def subscribe():
            rpc.forward_logs().__enter__()

        if __name__ == "__main__":
            with rpc.LocalCluster(1) as (worker,):
                with rpc.forward_logs():
                    rpc.rpc_sync(worker, logging.info, ("the line",))
                assert rpc.rpc_sync(worker, is_stock)
                rpc.rpc_sync(worker, subscribe)
                assert not is_stock()
            assert is_stock()
            print([path.read_text().count("the line") for path in pathlib.Path().glob("*.log")])
    """
    assert launch.script(program).finish().splitlines() == ["INFO:root:the line", "[1, 1, 1]"]


def test_misuse():
    with pytest.raises(ValueError, match="'loud'"):
        rpc.forward_logs("loud")
    with pytest.raises(TypeError, match=r"logging\.INFO"):
        rpc.forward_logs(logging.info)
    with rpc.forward_logs() as block, pytest.raises(rpc.RpcError, match="open already"), block:
        pass
