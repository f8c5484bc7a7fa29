"""Whether things defined in `__main__` travel by name or by value."""

import sys


def test_a_shared_script_keeps_state_in_the_callees_globals(launch):
    script = """
        import os, threading
        import rpcfast as rpc

        LOCK, EARLY, LATE = threading.Lock(), [], []

        class Box:
            made = 0
            def __init__(self):
                Box.made += 1

        def early():
            with LOCK:
                EARLY.append(1)
            return len(EARLY), Box.made

        rpc.init_rpc()

        def late():
            LATE.append(1)
            return len(LATE)

        rpc.barrier()
        if os.environ["RANK"] == "0":
            def only_here():
                return early()[0] * 100

            assert type(rpc.rpc_sync(1, Box)) is Box
            assert [rpc.rpc_sync(1, early) for _ in range(2)] == [(1, 1), (2, 1)]
            assert [rpc.rpc_sync(1, late) for _ in range(50)] == list(range(1, 51))
            assert rpc.rpc_sync(1, only_here) == 300
            assert rpc.rpc_sync(1, lambda: early()[0]) == 4
            assert (EARLY, LATE) == ([], [])

            def early():
                return "another version"

            assert rpc.rpc_sync(1, early) == "another version"

            def needs_a_lock():
                return LOCK.locked()

            print(rpc.rpc_async(1, needs_a_lock).exception())
        rpc.shutdown()
    """
    outputs = [process.finish() for process in launch.ranks(script, 2)]
    assert "lacks __main__.needs_a_lock" in outputs[0]


def test_interactive_definitions_go_by_value_and_can_be_redefined(launch):
    session = """if True:
        import dataclasses, enum
        import rpcfast as rpc

        with rpc.LocalCluster(1):
            class Colour(enum.Enum):
                RED = 1

            @dataclasses.dataclass
            class Point:
                x: int
                colour: Colour = Colour.RED
                def moved(self):
                    return Point(self.x + STEP)

            class Oops(Exception):
                pass

            def even(n): return n == 0 or odd(n - 1)
            def odd(n): return n != 0 and even(n - 1)
            def fail(): raise Oops(1)

            STEP = 1
            assert rpc.rpc_sync(1, Point(1).moved) == Point(2)
            STEP = 5
            assert Point(1).moved() == rpc.rpc_sync(1, Point.moved, (Point(1),)) == Point(6)
            assert rpc.remote(1, Point, (2,)).rpc_sync().moved() == Point(7)
            assert rpc.rpc_sync(1, even, (10,)) is True
            assert type(rpc.rpc_async(1, fail).exception()) is Oops
            def even(n): return "new"
            print(rpc.rpc_sync(1, even, (10,)))
    """
    assert launch.command(sys.executable, "-c", session).finish().endswith("new\n")


def test_a_local_cluster_imports_a_guarded_script(launch):
    script = """
        import rpcfast as rpc
        SEEN = []

        def count():
            SEEN.append(1)
            return len(SEEN)

        if __name__ == "__main__":
            with rpc.LocalCluster(1):
                print([rpc.rpc_sync(1, count) for _ in range(3)], SEEN)
    """
    assert launch.script(script).finish() == "[1, 2, 3] []\n"


def test_a_local_cluster_does_not_run_an_unguarded_script_again(launch):
    script = """
        import rpcfast as rpc
        print("once")

        def answer():
            return 42

        with rpc.LocalCluster(1):
            print(rpc.rpc_sync(1, answer))
    """
    assert launch.script(script).finish() == "once\n42\n"


def test_a_child_that_cannot_start_is_reported(launch):
    script = """
        import rpcfast as rpc

        def anything():
            pass

        if __name__ == "__main__":
            rpc.LocalCluster(1).__enter__()
        else:
            raise ImportError("only in the child")
    """
    output = launch.script(script).finish(status=1)
    assert "only in the child" in output
    assert "exited with code 1 before it joined" in output
