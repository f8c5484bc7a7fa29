# cython: binding=False
"""RecordFunction: the ways in which code marks a span for observers and profiles.

There are three: the `record_function` block, the wrapper behind decorators and operators, and the
functions that other Cython modules reach through observers.pxd. Each first counts down (see
observer.pyx) and makes a Record (see record.pyx) only if someone is due, so code can stay
marked for good. The block and the wrapper are called through vectorcall, which spares the tuple
and the dictionary that would otherwise be most of their idle cost.

Any thread may end what another started. Nothing here takes the runtime lock.
"""

cimport cython
from cpython.long cimport PyLong_AsVoidPtr, PyLong_FromVoidPtr
from cpython.object cimport PyObject, PyObject_Call

from rpcfast._runtime.future cimport Future, adopt
from rpcfast._runtime.lock cimport holds_lock
from rpcfast._observe.observer cimport (
    Audience,
    FLOPS,
    INPUTS,
    MODULES,
    OPERATOR,
    SHAPES,
    USER,
    install,
    maybe_due,
    select,
)
from rpcfast._observe.record cimport current_context, new_record

import sys
from functools import update_wrapper
from types import MethodType
from weakref import WeakSet

from rpcfast._observe.lazy_wrappers import code_of, wrap_in_function, wrap_resumable
from rpcfast.errors import RpcError


cdef extern from "Python.h":
    ctypedef PyObject* (*vectorcallfunc)(PyObject*, PyObject* const*, size_t, PyObject*) noexcept
    ctypedef struct TypeSlots "PyTypeObject":
        const char* tp_name
        unsigned long tp_flags
        Py_ssize_t tp_vectorcall_offset
        vectorcallfunc tp_vectorcall
        PyObject* tp_dict
    void PyType_Modified(TypeSlots* cls)
    unsigned long Py_TPFLAGS_HAVE_VECTORCALL
    unsigned long Py_TPFLAGS_METHOD_DESCRIPTOR
    Py_ssize_t PyVectorcall_NARGS(size_t flagged_count)
    vectorcallfunc PyVectorcall_Function(object function)
    object PyVectorcall_Call(object function, tuple args, dict kwargs)
    PyObject* PyObject_Vectorcall(PyObject*, PyObject* const*, size_t, PyObject*) noexcept

cdef enum:
    CACHED_CHOICES = 256  # for each operator

wrap_hooks = []  # each is called whenever a function is about to be wrapped
# The code of every decorated function, by which `with_modules` knows methods on the stack.
decorated_code = WeakSet()


cdef tuple positional(PyObject* const* values, size_t count):
    return tuple([<object>values[index] for index in range(PyVectorcall_NARGS(count))])


cdef dict keywords(PyObject* const* values, size_t count, PyObject* names):
    cdef Py_ssize_t index, first = PyVectorcall_NARGS(count)
    if names == NULL:
        return {}
    return {name: <object>values[first + index] for index, name in enumerate(<tuple>names)}


@cython.freelist(16)
@cython.no_gc
cdef class record_function:
    """record_function(name, args=None)

    Mark a span for observers and profiles: as a `with` block, as a decorator, or with `start`
    and `end`. `args` is shown on the record and in the trace.
    """

    cdef readonly str name
    cdef readonly object args
    cdef Record record
    cdef bint is_open
    cdef bint is_attached
    cdef list reentries  # (context, record) for each further use while the first is open

    def __init__(self, name, args=None):
        if not isinstance(name, str):
            hint = ' Write @record_function("name").' if callable(name) else ""
            raise TypeError(f"The name of a scope must be a str, not {name!r}.{hint}")
        self.name = str.__str__(name)
        self.args = args

    def __reduce__(self):
        return type(self), (self.name, self.args)

    def __enter__(self):
        enter(self)
        return self

    def __exit__(self, kind, error, traceback, /):
        leave(self, error)

    def start(self):
        """Start the span and return this handle, which any thread may `end`."""
        enter(self)
        return self

    def end(self, error=None):
        """End the span. A second end does nothing."""
        if error is not None and not isinstance(error, BaseException):
            raise TypeError(f"error must be an exception instance or None, not {error!r}")
        leave(self, error)

    def end_on(self, future):
        """Keep the open span going until `future` is done.

        Returns a future with the same outcome, which completes after the end callbacks.
        """
        cdef Future source = adopt(future)
        cdef Record record
        with cython.critical_section(self):
            if self.is_attached:
                raise RpcError(
                    f"Scope {self.name!r} already ends on a future; it can have only one."
                )
            if not self.is_open or self.reentries:
                raise RpcError(f"end_on needs scope {self.name!r} to be open, and open only once.")
            self.is_attached, record = True, self.record
        return source.then(Future.value) if record is None else record.finish_on(source)

    def _call_end_callbacks_on_future(self, fut):
        return self.end_on(fut)

    def __call__(self, function):
        if isinstance(function, (staticmethod, classmethod)):
            return type(function)(self(function.__func__))
        return observe(function, USER, self.name, "", self.args, None)


cdef inline int enter(record_function scope) except -1:
    cdef Record record = None
    cdef Audience audience
    if maybe_due(USER):
        audience = select(USER)
        if audience is not None:
            record = new_record(audience, USER, scope.name)
            record.args = scope.args
            record.begin(None, None)
    with cython.critical_section(scope):
        if scope.is_open:
            return reenter(scope, record)
        scope.record = record
        scope.is_open, scope.is_attached = True, False
    return 0


cdef int reenter(record_function scope, Record record) except -1:
    entry = <size_t>current_context(), record
    cdef list fresh = []
    if scope.reentries is None:
        scope.reentries = fresh
    scope.reentries.append(entry)
    return 0


cdef inline int leave(record_function scope, error) except -1:
    cdef Record record
    cdef bint is_attached = False
    cdef Py_ssize_t index
    with cython.critical_section(scope):
        if scope.reentries and (index := reentry_to_leave(scope)) >= 0:
            record = scope.reentries.pop(index)[1]
        else:
            record, is_attached = scope.record, scope.is_attached
            scope.is_open, scope.record = False, None
    if record is None:
        return 0
    return record.detach() if is_attached else record.finish(error)


cdef Py_ssize_t reentry_to_leave(record_function scope) except -2:
    """This context's latest, or else the latest of all if the first use has ended, or else -1."""
    cdef size_t context = <size_t>current_context()
    cdef Py_ssize_t index = len(scope.reentries) - 1
    while index >= 0 and scope.reentries[index][0] != context:
        index -= 1
    return index if index >= 0 or scope.is_open else len(scope.reentries) - 1


cdef object new_scope(PyObject* cls, PyObject* const* values, size_t count, PyObject* names):
    cdef record_function scope = record_function.__new__(record_function)
    if names == NULL and PyVectorcall_NARGS(count) == 1 and type(<object>values[0]) is str:
        scope.name = <str>values[0]
    else:
        scope.__init__(*positional(values, count), **keywords(values, count, names))
    return scope


@cython.final
cdef class Observed:
    """A function whose calls are records. It stands in for the function in every way."""

    cdef vectorcallfunc entry
    cdef vectorcallfunc target
    cdef object function
    cdef int scope
    cdef str name
    cdef str overload
    cdef object args
    cdef object count_flops
    cdef dict __dict__
    cdef object __weakref__

    def __cinit__(self, function, int scope, str name, str overload, args, count_flops):
        self.entry = call_observed
        self.target = PyVectorcall_Function(function)
        if self.target == NULL:
            self.target = PyObject_Vectorcall
        self.function, self.scope, self.name, self.overload = function, scope, name, overload
        self.args, self.count_flops = args, count_flops

    def __call__(self, /, *args, **kwargs):
        return PyVectorcall_Call(self, args, kwargs)

    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self, instance)

    def __set_name__(self, owner, name):
        # torch.compile starts from a module's `forward`, which must be a real function.
        if name == "forward" and getattr(owner, "__dict__", {}).get(name) is self:
            setattr(owner, name, update_wrapper(wrap_in_function(self), self.function))

    def __repr__(self):
        return f"<{self.function!r} observed as {self.name!r}>"

    def __reduce__(self):
        # Like a function, go by name where the name leads here.
        found = sys.modules.get(getattr(self, "__module__", None))
        for part in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        return self.__qualname__ if found is self else self._reduce_by_value()

    def _reduce_by_value(self):
        made_from = self.function, self.scope, self.name, self.overload, self.args, self.count_flops
        return restore, made_from, vars(self)

    def _begin(self, tuple inputs, dict keyword_inputs):
        cdef Audience audience = select(self.scope) if maybe_due(self.scope) else None
        return None if audience is None else begin_call(self, audience, inputs, keyword_inputs)


cdef Record begin_call(Observed site, Audience audience, tuple inputs, dict keyword_inputs):
    cdef Record record = new_record(audience, site.scope, site.name)
    record.overload = site.overload
    record.args = site.args
    if audience.wants & (FLOPS | MODULES):
        record.noted().function = site.function
        record.notes.count_flops = site.count_flops
    record.begin(inputs, keyword_inputs)
    return record


cdef PyObject* call_observed(
    PyObject* site, PyObject* const* values, size_t count, PyObject* names
) noexcept:
    # Both branches are tail calls, and hand on NULL with the error still set.
    if maybe_due((<Observed>site).scope):
        return (<vectorcallfunc>call_recorded)(site, values, count, names)
    return (<Observed>site).target(<PyObject*>(<Observed>site).function, values, count, names)


ctypedef object (*CheckedCall)(PyObject*, PyObject* const*, size_t, PyObject*)


cdef object call_recorded(PyObject* self, PyObject* const* values, size_t count, PyObject* names):
    cdef Observed site = <Observed>self
    cdef CheckedCall target = <CheckedCall>site.target
    cdef Audience audience = select(site.scope)
    cdef Record record
    if audience is None:
        return target(<PyObject*>site.function, values, count, names)
    if audience.wants & (INPUTS | SHAPES | FLOPS | MODULES):
        record = begin_call(
            site, audience, positional(values, count), keywords(values, count, names)
        )
    else:
        record = begin_call(site, audience, None, None)
    try:
        value = target(<PyObject*>site.function, values, count, names)
    except BaseException as error:
        record.finish(error)
        raise
    record.set_output(value)
    record.finish(None)
    return value


def restore(function, *site):
    for hook in wrap_hooks:
        hook()
    code = code_of(function)
    if code is not None:
        decorated_code.add(code)
    return Observed(function, *site)


def observe(function, int scope, str name, str overload, args, count_flops):
    """Wrap a function, a coroutine function or a generator function of either kind."""
    if not callable(function):
        raise TypeError(f"Only a callable can be decorated, not {function!r}")
    site = restore(function, scope, name, overload, args, count_flops)
    return update_wrapper(wrap_resumable(function, site) or site, function)


def observe_operator(function, str name, str overload, count_flops):
    return observe(function, OPERATOR, name, overload, None, count_flops)


cdef class Dispatcher:
    """The part of an operator that runs on each call: finding the overload by the arguments' types.

    `registry` maps a base name to (overloads, cache). A subclass supplies `_choose`.
    """

    cdef dict registry
    cdef readonly str _base
    cdef readonly str _overload

    def __init__(self, dict registry not None, str base not None, str overload not None):
        self.registry, self._base, self._overload = registry, base, overload

    def __call__(self, /, *args, **kwargs):
        cdef dict cache
        cdef list parts = [self._overload]
        overloads, cache = self.registry.get(self._base) or ((), {})
        for value in args:
            parts.append(type(value))
        for keyword, value in kwargs.items():
            parts.append(keyword)
            parts.append(type(value))
        key = tuple(parts)
        function = cache.get(key)
        if function is None:
            function = self._choose(overloads, args, kwargs)
            if len(cache) < CACHED_CHOICES and not any([each.reads_values for each in overloads]):
                cache[key] = function
        # The choice is made by now, so an error in the function cannot pass for a mismatch.
        return PyObject_Call(function, args, kwargs)


cdef Record start_operator(str name, str overload, tuple inputs):
    cdef Audience audience = select(OPERATOR)
    if audience is None:
        return None
    if name is None or overload is None:
        raise TypeError("An operator's name and overload must be str, not None")
    cdef Record record = new_record(audience, OPERATOR, name)
    record.overload = overload
    record.begin(inputs, None)
    return record


@cython.final
cdef class FunctionObserver(Observer):
    cdef StartFunction start
    cdef EndFunction end
    cdef void* data

    cdef object on_start(self, object record):
        cdef void* state = NULL if self.start == NULL else self.start(<Record>record, self.data)
        return PyLong_FromVoidPtr(state)

    cdef int on_end(self, object record, object state) except -1:
        if self.end != NULL:
            self.end(<Record>record, PyLong_AsVoidPtr(state), self.data)
        return 0


cdef Observer add_c_observer(
    StartFunction start, EndFunction end, void* data, double probability, int scopes, int wants
):
    cdef FunctionObserver observer = FunctionObserver.__new__(FunctionObserver)
    observer.start, observer.end, observer.data = start, end, data
    observer.wants = wants
    install(observer, scopes, probability, None, False)
    return observer


def holds_runtime_lock():
    """For tests of what runs outside it. With the GIL there is no such lock."""
    return holds_lock()


def set_traced_methods(dict methods not None):
    """Give Observed special methods for a compiler to read. Python goes on using the slots."""
    cdef TypeSlots* slots = <TypeSlots*><PyObject*>Observed
    (<dict>slots.tp_dict).update(methods)
    PyType_Modified(slots)


cdef int enable_vectorcall() except -1:
    # Cython has no syntax for these slots.
    cdef Observed sample = Observed(len, USER, "", "", None, None)
    cdef TypeSlots* slots = <TypeSlots*><PyObject*>Observed
    slots.tp_vectorcall_offset = <char*>&sample.entry - <char*><PyObject*>sample
    slots.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR
    (<TypeSlots*><PyObject*>record_function).tp_vectorcall = <vectorcallfunc>new_scope
    # So that a pickle, too, fetches the class from there, which prepares for torch.compile.
    (<TypeSlots*><PyObject*>record_function).tp_name = "rpcfast.profiler.record_function"
    return 0


enable_vectorcall()
