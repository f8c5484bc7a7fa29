import os
import time

from support import eventually

from rpcfast._runtime import cgroup
from rpcfast._transport.control_thread import ControlThread


def test_the_clock_for_judging_others_slows_down_on_an_overloaded_host(tmp_path, monkeypatch):
    load = tmp_path / "loadavg"
    load.write_text(f"1.00 1.00 1.00 {800 * os.cpu_count()}/90000 4321\n")
    monkeypatch.setattr(cgroup, "_LOAD", load)
    began, control = time.monotonic(), ControlThread()
    control.every(0.3, lambda: None)
    control.start()
    try:
        eventually(lambda: control.clock)
        assert control.clock <= (time.monotonic() - began) / 50
        load.unlink()  # as on a system that does not tell its load
        eventually(lambda: control.clock > 0.5)
    finally:
        control.stop()
