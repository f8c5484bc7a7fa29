"""The work that the always-on counters add to each call that is served."""

from rpcfast._rpc.targets cimport Counters, FunctionCounter
from rpcfast._runtime.clock cimport now


def repeat(int loops):
    cdef FunctionCounter counter = Counters().of("function")
    cdef double arrived = now()
    for _ in range(loops):
        counter.count(now() - arrived, False)
