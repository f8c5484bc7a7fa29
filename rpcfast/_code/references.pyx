"""What each call looks at, on both sides, while no code and no global has changed.

Everything slower is in `gathering` and `mirror`, which fill these objects. The runtime lock guards
them.
"""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_DECREF, Py_INCREF

from rpcfast._runtime.lock cimport resume_other_threads, stop_other_threads


cdef extern from "Python.h":
    void Py_SET_TYPE(PyObject* value, PyTypeObject* kind)

cdef enum:
    # A pool runs task after task in one call, and only the latest still uses anything.
    USES_OF_ONE_HOLD = 64

# Counts what can make a mirror differ from a Uses that was installed: another version, or module.
cdef long long clock = 1
cdef set running = set()
cdef list on_end = []

holds = running
after_hold = on_end  # run when a hold ends, and empty unless calls see different values


cdef long long clock_now() noexcept:
    return clock


def read_clock():
    return clock


def advance_clock():
    global clock
    clock += 1


@cython.final
cdef class Uses:
    """The versions that some code reaches, in the order in which to install them.

    At a receiver it has `copies` of them by key. `value` is what its root stood for when the clock
    read `entered_at`, or with `is_weak` a weak reference to that.
    """

    def __init__(self, number, root, tuple versions, frozenset assigns, tuple modules):
        self.id, self.root, self.versions = number, root, versions
        self.assigns, self.modules = assigns, modules


@cython.final
cdef class CodeReference:
    """How a function, a class or a module travels: as a `reduction`, or as a request's `name`.

    That is right while the snapshot holds, and the `costly` bindings, which it leaves out, are
    current. One that `is_lasting` keeps nothing alive that a module does not. One that
    `needs_catalog` leads to the user's code.
    """

    def __init__(self, target):
        self.target, self.snapshot, self.costly = target, Snapshot(), ()

    cdef bint is_current(self, object codec, long long stamp) except -1:
        if not self.snapshot.holds():
            return False
        for binding in self.costly:
            if not binding.is_current(codec, stamp):
                return False
        return True


@cython.final
cdef class Receivers:
    """The workers for which a message is packed, as far as that changes how code travels.

    `origin` is that of the one receiver, which needs no mirror of its own globals. `manifests` has
    the digests of each, if all are peers. `by_source` says that they run another Python.
    """

    def __init__(self, origin, tuple manifests, bint by_source):
        self.references = {}  # by the id of the target
        self.origin, self.manifests, self.by_source = origin, manifests, by_source


@cython.final
cdef class Hold:
    """What a running call uses, so that a later call's versions do not show in it."""

    cpdef add(self, Uses uses):
        if not self.uses:
            running.add(self)
        elif self.uses[-1] is uses:
            return
        elif len(self.uses) >= USES_OF_ONE_HOLD:
            del self.uses[0]
        self.uses.append(uses)

    cdef int end(self) except -1:
        running.discard(self)
        self.uses, self.call = [], None
        if self.finished is not None:
            self.finished.set_result(None)
        for callback in on_end[:1]:
            callback()
        return 0


cdef Hold hold_for(object call):
    cdef Hold hold = Hold.__new__(Hold)
    hold.uses, hold.call = [], call
    return hold


cdef object enter_quickly(Uses uses, Hold hold):
    """The root's value if all of it is still installed, and otherwise None."""
    if uses.entered_at != clock:
        return None
    value = uses.value() if uses.is_weak else uses.value
    if hold is not None:
        hold.add(uses)
    return value


def set_class(names, type kind not None):
    """Assign the `__class__` of a dict, which Python refuses. The two must have one layout."""
    if not (isinstance(names, dict) and issubclass(kind, dict)):
        raise TypeError("This is for a dict, and a subclass of it that adds no field.")
    before = type(names)
    if kind is not dict:
        Py_INCREF(kind)
    stop_other_threads()  # one may be between its test of the type and its look-up
    Py_SET_TYPE(<PyObject*>names, <PyTypeObject*>kind)
    resume_other_threads()
    if before is not dict:
        Py_DECREF(before)
