"""Who observes: the table of observers, sampling, and the choice of an audience for a record.

Each scope has a countdown to the next record that anyone could want. It is 1 while an observer
wants everything, the nearest geometric draw while all are sampled, and out of reach otherwise.
So idle, disabled and sampled-out records all cost one decrement, and nothing asks a predicate.

Tables are immutable tuples, replaced under the runtime lock. Any thread may change them at any
time, also from inside a callback. A record takes that lock only to choose among observers.
"""

cimport cython
from cpython.contextvars cimport get_value
from libc.math cimport floor, log, log1p
from libc.stdint cimport INT64_MAX

from rpcfast._runtime.lock cimport exchange, take_lock

import gc
import os
import sys
from contextvars import ContextVar


cdef extern from "Python.h":
    object PyContextVar_Set(object variable, object value)
    int PyContextVar_Reset(object variable, object token) except -1

cdef extern from *:
    "static _Thread_local int thread_muted, thread_collects;"
    int thread_muted
    bint thread_collects

cdef object muted = ContextVar("rpcfast_muted", default=False)
cdef object memberships = ContextVar("rpcfast_local_observers", default=())
# Gives the observer that gathers what the current request causes. That is in no table, since
# requests come too often, and in no variable of its own, since setting one costs 0.3 µs.
cdef CollectorFinder find_collector = NULL

pause_hooks = []  # told of each `paused` block, for sources of events that make no records

cdef dict installed = {}  # key -> Observer, in order of arrival
cdef list tables = [()] * SCOPES  # the enabled observers of each scope
cdef list steady = [None] * SCOPES  # a ready Audience, where a table is the same for every record
cdef int64_t armed_at[3]
cdef Py_ssize_t open_collectors = 0
cdef uint64_t changes = 0
cdef bint watches_collections = False
cdef bint ever_muted = False  # Python caches the lookup of a variable only if it is set


cdef class Observer:
    """A registered observer. Any thread may enable, disable or remove it."""

    cdef object on_start(self, object record):
        return None

    cdef int on_end(self, object record, object state) except -1:
        return 0

    cdef bint replaces(self, Observer other) noexcept:
        """Whether this collector's events will reach `other` anyway, through a reply."""
        return False

    cdef int64_t draw(self) noexcept:
        """The number of records up to and including the next one sampled (SplitMix64)."""
        self.random += 0x9E3779B97F4A7C15ULL
        cdef uint64_t bits = self.random
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
        cdef double uniform = (((bits ^ (bits >> 31)) >> 11) + 1) / 9007199254740992.0
        cdef double gap = floor(log(uniform) / log1p(-self.sampling_prob))
        return <int64_t>gap + 1 if gap < 1e18 else INT64_MAX

    def enable(self):
        """Resume observing. An observer that was disabled for raising gets another chance."""
        take_lock()
        if installed.get(self.key) is not self:
            raise ValueError("This observer was removed. Add it again to use it.")
        self.enabled, self.failed = True, False
        rebuild()

    def disable(self):
        """Observe no new records. Those that have started still get their end callback."""
        self.enabled = False
        rebuild()

    def remove(self):
        """Disable for good. A second removal does nothing."""
        self.enabled = False
        installed.pop(self.key, None)
        rebuild()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.remove()


@cython.final
cdef class Membership:
    """Lets a context reach a local observer, which ends when no context can reach it."""

    cdef uint64_t key

    def __del__(self):
        observer = installed.get(self.key) if installed is not None else None
        if observer is not None:
            observer.remove()


@cython.final
@cython.freelist(16)
cdef class Audience:
    """The observers of one record. Sinks are profiles: they run no user code."""


cdef Audience audience_of(list observers):
    cdef Audience audience = Audience.__new__(Audience)
    cdef Observer observer
    cdef list callbacks = [], sinks = []
    for observer in observers:
        audience.wants |= observer.wants
        audience.in_python |= observer.in_python
        (sinks if observer.is_sink else callbacks).append(observer)
    audience.callbacks, audience.sinks = tuple(callbacks), tuple(sinks)
    return audience


cdef Audience audience_of_one(Observer sink):
    cdef Audience audience = Audience.__new__(Audience)
    audience.callbacks, audience.sinks, audience.wants = (), (sink,), sink.wants
    return audience


cdef int install(Observer observer, int scopes, double probability, seed, bint local) except -1:
    cdef Membership membership
    if not 0 <= probability <= 1:
        raise ValueError(f"sampling_prob must be from 0 to 1, not {probability!r}")
    if seed is not None and not isinstance(seed, int):
        raise TypeError(f"seed must be an int or None, not {seed!r}")
    # Keys are random because a profile's key travels to other workers and may come back.
    observer.key = int.from_bytes(os.urandom(8), "little")
    observer.random = observer.key if seed is None else seed % 2 ** 64
    observer.scopes = scopes if probability > 0 else 0
    observer.sampling_prob = probability
    if 0 < probability < 1:
        for scope in range(SCOPES):
            observer.left[scope] = observer.draw()
    observer.is_local = local
    if local:
        kept = [each for each in get_value(memberships) if (<Membership>each).key in installed]
        membership = Membership.__new__(Membership)
        membership.key = observer.key
        memberships.set((*kept, membership))
    watch_collections()
    observer.enabled = True
    installed[observer.key] = observer
    return rebuild()


cdef int rebuild() except -1:
    global changes
    cdef Observer observer
    cdef int scope
    take_lock()
    changes += 1
    cdef uint64_t change = changes
    cdef list everyone = list(installed.copy().values())
    cdef list new_tables = [], new_steady = []
    for scope in range(SCOPES):
        chosen = []
        alike = True
        for observer in everyone:
            if observer.enabled and observer.scopes & (1 << scope):
                chosen.append(observer)
                alike = alike and not observer.is_local and observer.sampling_prob == 1
        new_tables.append(tuple(chosen))
        new_steady.append(audience_of(chosen) if chosen and alike else None)
    # Allocating can run a finalizer and switch threads. A later change has then seen ours.
    old_tables, old_steady = tables[:], steady[:]
    if change == changes:
        for scope in range(SCOPES):
            settle(scope, 1)
            tables[scope] = new_tables[scope]
            steady[scope] = new_steady[scope]
            arm(scope)
    del old_tables, old_steady  # only now may the finalizers of removed observers run
    return 0


cdef void settle(int scope, int64_t count) noexcept:
    """Count down afresh, and charge the records that have gone by to each sampled observer."""
    cdef int64_t passed = armed_at[scope] - exchange(&countdown[scope], count)
    armed_at[scope] = count
    for observer in <tuple>tables[scope]:
        if (<Observer>observer).sampling_prob < 1:
            (<Observer>observer).left[scope] -= passed


cdef void arm(int scope) noexcept:
    cdef int64_t nearest = 1 if open_collectors else INT64_MAX
    for observer in <tuple>tables[scope]:
        if (<Observer>observer).sampling_prob == 1:
            nearest = 1
        else:
            nearest = min(nearest, max(1, (<Observer>observer).left[scope]))
    settle(scope, nearest)


cdef bint is_member(Observer observer) except -1:
    for membership in <tuple>get_value(memberships):
        if (<Membership>membership).key == observer.key:
            return True
    return False


cdef Audience select(int scope):
    """Return the observers that are due for the record about to start, or None."""
    cdef Observer observer, collector = None
    cdef Audience audience = <Audience>steady[scope]
    cdef bint silent = thread_muted or (ever_muted and get_value(muted) is True)
    if open_collectors:
        collector = find_collector()
        if collector is not None and not collector.enabled:
            collector = None
    if audience is not None and collector is None:
        exchange(&countdown[scope], 1)
        return None if silent else audience
    take_lock()
    if not tables[scope]:
        arm(scope)
        return None if silent or collector is None else audience_of_one(collector)
    cdef list due = []
    settle(scope, 1)
    for observer in <tuple>tables[scope]:
        if observer.sampling_prob < 1:
            if observer.left[scope] > 0:
                continue
            observer.left[scope] += observer.draw()  # other threads may have counted past 0
        if observer.is_local and not is_member(observer):
            continue
        if collector is None or not collector.replaces(observer):
            due.append(observer)
    arm(scope)
    if collector is not None:
        due.append(collector)
    return audience_of(due) if due and not silent else None


cdef void count_collectors(int change) noexcept:
    global open_collectors
    cdef int scope
    take_lock()
    open_collectors += change
    for scope in range(SCOPES):
        if not <tuple>tables[scope]:
            armed_at[scope] = 1 if open_collectors else INT64_MAX
            exchange(&countdown[scope], armed_at[scope])
        elif steady[scope] is None:  # or else every record is due, with or without collectors
            settle(scope, 1)
            arm(scope)


cdef int open_collector(Observer collector, CollectorFinder finder) except -1:
    """Give `collector` every record that starts where `finder()`, the same for all, returns it."""
    global find_collector
    watch_collections()
    find_collector = finder
    collector.enabled = True
    count_collectors(1)
    return 0


cdef int close_collector(Observer collector) except -1:
    if collector.enabled:
        collector.enabled = False
        count_collectors(-1)
    return 0


cdef int mute_thread(int change) noexcept:
    """The cheap way, for code that starts no work elsewhere."""
    global thread_muted
    thread_muted += change
    return 0


cdef bint may_set_variables() noexcept:
    """False in a finalizer, such as a generator's, on Python 3.11.

    There the garbage collector can run in the middle of `ContextVar.set`, and a second `set` from
    inside it frees what the first is reading.
    """
    return not thread_collects


def note_collection(phase, _info):
    global thread_collects
    thread_collects = phase == "start"


cdef inline int watch_collections() except -1:
    global watches_collections
    if not watches_collections:
        watches_collections = True
        if sys.version_info < (3, 12):
            gc.callbacks.append(note_collection)
    return 0


def stop_watching_collections():
    """At shutdown, unless an observer is left."""
    global watches_collections, thread_collects
    if not installed and not open_collectors and note_collection in gc.callbacks:
        gc.callbacks.remove(note_collection)
        watches_collections = thread_collects = False


cdef object mute_context():
    """The way that also follows callbacks, forks and tasks. Returns a token to undo it."""
    global ever_muted
    if thread_collects:
        mute_thread(1)
        return False
    ever_muted = True
    return PyContextVar_Set(muted, True)


cdef int unmute_context(object token) except -1:
    return mute_thread(-1) if token is False else PyContextVar_Reset(muted, token)


cdef class paused:
    """Context manager: nothing in the block, or started from it, is observed or profiled."""

    cdef list tokens

    def __cinit__(self):
        self.tokens = []

    def __enter__(self):
        watch_collections()
        self.tokens.append(mute_context())
        for hook in pause_hooks:
            hook(1)

    def __exit__(self, kind, error, traceback):
        for hook in pause_hooks:
            hook(-1)
        unmute_context(self.tokens.pop())


@cython.final
cdef class CallbackObserver(Observer):
    cdef object start
    cdef object end

    cdef object on_start(self, object record):
        return None if self.start is None else self.start(record)

    cdef int on_end(self, object record, object state) except -1:
        if self.end is not None:
            self.end(record, state)
        return 0

    def __repr__(self):
        return f"<Observer {self.start or self.end!r}>"


def add_callbacks(start, end, int scopes, double probability, seed, inputs, outputs, local):
    cdef CallbackObserver observer = CallbackObserver.__new__(CallbackObserver)
    observer.start, observer.end = start, end
    observer.in_python = True
    observer.wants = (INPUTS if inputs else 0) | (OUTPUTS if outputs else 0)
    install(observer, scopes, probability, seed, local)
    return observer


rebuild()
