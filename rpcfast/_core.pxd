from rpcfast._observe.observer cimport Observer
from rpcfast._observe.record cimport Record

ctypedef void* (*StartFunction)(Record record, void* data) noexcept
ctypedef void (*EndFunction)(Record record, void* state, void* data) noexcept

cdef Record start_operator(str name, str overload, tuple inputs)
cdef Observer add_c_observer(
    StartFunction start, EndFunction end, void* data, double probability, int scopes, int wants
)
