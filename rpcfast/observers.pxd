# The Cython interface: mark your own operators, and observe with C functions. Not for `nogil` code.

from rpcfast._core cimport EndFunction, StartFunction, add_c_observer, start_operator
from rpcfast._observe.observer cimport INPUTS, OPERATOR, OUTPUTS, Observer, maybe_due
from rpcfast._observe.record cimport Record

cdef enum:
    OPERATOR_SCOPE = 1
    USER_SCOPE = 2
    CALL_SCOPE = 4
    ALL_SCOPES = 7


cdef inline bint operator_due() noexcept:
    """Count one operator. If this is true, go on to `begin_operator`."""
    return maybe_due(OPERATOR)


cdef inline Record begin_operator(str name, str overload, tuple inputs):
    """Start a record after `operator_due`. It is None if nobody wants it after all."""
    return start_operator(name, overload, inputs)


cdef inline Record mark(str name):
    """Both steps, for an operator that shows no overload and no inputs."""
    return start_operator(name, "", None) if maybe_due(OPERATOR) else None


cdef inline int end_mark(Record record, object output, object error) except -1:
    """End a record, with None for an output or an error that it lacks."""
    if record is None:
        return 0
    if error is None:
        record.set_output(output)
    return record.finish(error)


cdef inline Observer add_observer(
    StartFunction start,
    EndFunction end,
    void* data,
    double sampling_prob,
    int scopes,
    bint needs_inputs,
    bint needs_outputs,
):
    """Register C callbacks; either may be NULL. What `start` returns is the `state` of `end`."""
    cdef int wants = (INPUTS if needs_inputs else 0) | (OUTPUTS if needs_outputs else 0)
    return add_c_observer(start, end, data, sampling_prob, scopes, wants)
