# cython: freethreading_compatible=True
"""An extension as a user would write it, built by test_cimport.py and by the benchmarks."""

from rpcfast.observers cimport (
    OPERATOR_SCOPE,
    Record,
    add_observer,
    begin_operator,
    end_mark,
    mark,
    operator_due,
)

cdef long starts = 0
log = []


cdef void* on_start(Record record, void* data) noexcept:
    (<long*>data)[0] += 1
    return <void*>(<long*>data)[0]


cdef void on_end(Record record, void* state, void* data) noexcept:
    log.append((record.name, record.overload, record.inputs, record.outputs, <long>state))
    repeat(1)


def observe(double sampling_prob):
    return add_observer(on_start, on_end, &starts, sampling_prob, OPERATOR_SCOPE, True, True)


def double(long value):
    cdef Record record = begin_operator("ext::double", "long", (value,)) if operator_due() else None
    end_mark(record, 2 * value, None)
    return 2 * value


def repeat(long count):
    for _ in range(count):
        end_mark(mark("ext::step"), None, None)
