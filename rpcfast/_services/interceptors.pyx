"""The path of a service's calls: choosing a replica at the caller, and admitting at the owner.

A request's data is (replica, creation), where `creation` is as for an RRef. The owner finds the
replica's present instance, which is the value of an RRef, and the call goes on as one to that RRef.
A reply carries data only if the call was refused. The runtime lock guards all state.
"""

cimport cython
from posix.time cimport clock_gettime, timespec

from rpcfast._runtime.future cimport Future
from rpcfast._runtime.pinning cimport Turns
from rpcfast._runtime.thread_pool cimport Pool, Task
from rpcfast._runtime.clock cimport now
from rpcfast._rpc.call cimport Call, wait_or_give_up
from rpcfast._rpc.caller cimport Caller
from rpcfast._rpc.packing cimport meta_of
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport CallInfo, Interceptor, Plugin, call_being_served
from rpcfast._rpc.request cimport OPENING, RUNNING, Request
from rpcfast._rref.slot cimport METHOD, Slot

import time

from rpcfast._rpc.agent import SERVICES
from rpcfast.errors import Overloaded, RpcError, ServiceEnded, WorkerLost

cdef enum:
    # A worker that has just answered is still polling, and answers twice as fast as one that must
    # be woken. So quick calls go to an idle replica in runs, short enough to keep the shares even.
    QUICK_CALL_US = 200
    RUNS = 8  # a run is this much shorter than the row of quick calls before it
    LONGEST_ROW = 8192

cdef object key = SERVICES
# A lease must run out while the machine sleeps, when Linux's monotonic clock stands still.
cdef int lease_clock = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


cpdef double lease_time() noexcept:
    cdef timespec moment
    clock_gettime(lease_clock, &moment)
    return moment.tv_sec + moment.tv_nsec * 1e-9


# At the caller


@cython.final
cdef class Endpoint:
    """A replica as one caller sees it. `busy` counts that caller's calls to it."""

    cdef readonly Peer peer
    cdef readonly object replica
    cdef readonly long busy
    cdef tuple data
    cdef double used_at

    def __init__(self, Peer peer not None, replica):
        self.peer, self.replica, self.data = peer, replica, (replica, None)


@cython.final
cdef class Attempt(Interceptor):
    """One sending of a call. The flags tell our failures from a method's error of their kind."""

    cdef readonly Endpoint endpoint
    cdef readonly double began
    cdef readonly bint was_refused
    cdef readonly bint was_lost
    cdef readonly bint was_sent
    cdef bint is_counted
    cdef Interceptor creation

    def __init__(self, Endpoint endpoint not None):
        self.aim(endpoint)

    cdef int aim(self, Endpoint endpoint) except -1:
        self.endpoint, self.key, self.data = endpoint, key, endpoint.data
        self.watches = self.is_brief = self.is_counted = True
        self.began = endpoint.used_at = now()
        endpoint.busy += 1
        return 0

    def creating(self, Interceptor creation not None):
        """Stand in for the interceptor of a call whose result stays on the owner."""
        self.creation, self.on_sent = creation, creation.on_sent
        self.data = self.endpoint.replica, creation.data[2]
        return self

    cpdef object ended(self, CallInfo info, object data):
        self.endpoint.busy -= self.is_counted
        self.is_counted = False
        if info.error is not None:
            self.was_refused, self.was_sent = data is not None, info.id is not None
            self.was_lost = not info.arrived and isinstance(info.error, WorkerLost)
            if self.creation is not None:
                self.creation.ended(info, None)

    def __dealloc__(self):
        if self.is_counted and self.endpoint is not None:  # the call raised before it began
            self.endpoint.busy -= 1


cdef class Balancer:
    """Sends a call at once to the least busy replica. A subclass deals with all other cases."""

    cdef Caller caller
    cdef Peer own
    cdef Endpoint last
    cdef int quick_calls
    cdef int left_of_run
    cdef public tuple endpoints
    cdef public bint is_holding  # calls wait here, and no later one may overtake them
    cdef public bint may_resend  # so the arguments of a call that nobody waits for must be kept

    def __init__(self, Caller caller not None, Peer own not None):
        self.caller, self.own, self.endpoints = caller, own, ()

    cpdef Endpoint least_busy(self, tuple excluded=()):
        """Among equals, the one that has waited longest for a call. None if there is none."""
        cdef Endpoint each, best = None
        for each in self.endpoints:
            if each.peer.lost_because is not None or each.peer.leaving or each in excluded:
                continue
            if best is None or each.busy < best.busy or (
                each.busy == best.busy and each.used_at < best.used_at
            ):
                best = each
        return best

    cpdef Endpoint choose(self):
        """Where a new call can go at once, or None."""
        cdef Endpoint each, best = None if self.is_holding else self.least_busy()
        if best is None and call_being_served() is not None:
            # A worker that is leaving waits for its handlers, so they must not wait for it to go.
            for each in self.endpoints:
                if each.peer.leaving and each.peer.lost_because is None:
                    return each
        return best

    cdef Endpoint choose_for_run(self):
        cdef Endpoint last = self.last, best = self.choose()
        cdef bint is_quick = last is not None and now() - last.used_at < QUICK_CALL_US * 1e-6
        if is_quick:
            self.quick_calls += self.quick_calls < LONGEST_ROW
        else:
            self.quick_calls //= 2
        self.left_of_run = min(self.left_of_run - 1, self.quick_calls // RUNS)
        if best is not None and self.left_of_run > 0 and not last.busy and last in self.endpoints:
            if last.peer.lost_because is None and not last.peer.leaving:
                return last
        self.last, self.left_of_run = best, 0 if best is None else self.quick_calls // RUNS
        return best

    cpdef Call send(self, Attempt attempt, str mode, str method, timeout, args, kwargs):
        return self.caller.call(
            attempt.endpoint.peer, mode, None, args, kwargs or None, timeout, attempt, method, True
        )

    def call_sync(self, str method, timeout, args, kwargs):
        cdef Endpoint endpoint = self.choose_for_run()
        if endpoint is None:
            return self.wait_and_call(method, timeout, args, kwargs, None, None)
        cdef Attempt attempt = Attempt.__new__(Attempt)
        attempt.aim(endpoint)
        try:
            return wait_or_give_up(self.send(attempt, "rpc_sync", method, timeout, args, kwargs))
        except RpcError as error:
            if not (attempt.was_lost or attempt.was_refused):
                raise
            failure = [error]
        return self.wait_and_call(method, timeout, args, kwargs, attempt, failure.pop())

    def call_async(self, str method, timeout, args, kwargs):
        cdef Endpoint endpoint = None if self.may_resend else self.choose_for_run()
        cdef Attempt attempt = Attempt.__new__(Attempt)
        if endpoint is not None:
            attempt.aim(endpoint)
            call = self.send(attempt, "rpc_async", method, timeout, args, kwargs)
            if attempt.was_sent or not attempt.was_lost:
                return call
            call.exception()
        return self.route_call(method, timeout, args, kwargs)

    def hold_shutdown(self, int calls):
        """A graceful shutdown waits for calls that are held here, as for those that are sent."""
        self.own.awaited += calls


def give_up_awaiting(Future call not None):
    """Do what is done when a task that awaits this very call is cancelled."""
    call.awaiter_cancelled()


# At the owner


@cython.final
cdef class Gate:
    """The way in to one replica. `closed` is None, or makes the error for a call yet to start."""

    cdef readonly str name
    cdef readonly object instance
    cdef readonly long unanswered
    cdef readonly unsigned long long served
    cdef readonly unsigned long long refused
    cdef public object closed
    cdef Py_ssize_t limit
    cdef Slot slot
    cdef tuple data
    cdef set unstarted  # and those that have started since the last count
    cdef object __weakref__

    def __init__(self, str name not None, max_queued):
        self.name, self.limit, self.unstarted = name, max_queued or 0, set()

    def install(self, instance):
        """Let later calls go to this RRef's value.

        After a `one_at_a_time` object they start only when that has finished its own.
        """
        cdef Slot slot = instance._slot
        cdef Handover handover = Handover.__new__(Handover)
        cdef Turns old = None if self.slot is None else turns_of(self.slot)
        data = instance._id, METHOD, None
        handover.old, handover.new = old, turns_of(slot)
        if old is not None and old.thread is not None and handover.new.holder is None:
            handover.new.take_turn(handover, handover)
            if old.take_turn(handover, handover):
                handover.resume()
        self.instance, self.slot, self.data = instance, slot, data

    cpdef Py_ssize_t count_waiting(self) except -1:
        """The calls that have not started, without those that a thread is free to start."""
        cdef Request request
        cdef Py_ssize_t queued = 0, free
        for request in list(self.unstarted):
            if request.cancelled or has_started(request):
                self.unstarted.discard(request)
            else:
                queued += request.state <= OPENING
        if self.slot.pinned is not None:
            free = self.unanswered == len(self.unstarted)
        else:
            free = max((<Pool>self.slot.pool).free_permits(), 0)
        return len(self.unstarted) - min(queued, free)


cdef inline bint has_started(Request request) noexcept:
    if request.state < RUNNING:
        return False
    return request.continuation is None or request.continuation.has_started


cdef inline Turns turns_of(Slot slot):
    return slot if slot.pinned is None else slot.pinned.turns


@cython.final
cdef class Handover(Task):
    """Has the new instance's turn while it waits in the old one's queue."""

    cdef Turns old
    cdef Turns new

    def resume(self):
        self.old.leave(self)
        self.new.leave(self)


@cython.final
cdef class Admission(Interceptor):
    cdef Gatekeeper keeper
    cdef Gate gate
    cdef Request request  # None if it was refused
    cdef object creation

    cpdef object target(self, CallInfo info, object function):
        return self.check(info, function)

    cpdef object batch_target(self, object function):
        return self.check(None, function)

    cdef object check(self, CallInfo info, object function):
        """The arguments are loaded, so nothing but the start is left."""
        if self.gate is None:
            raise ServiceEnded("The service has been stopped.")
        if self.gate.closed is not None or lease_time() >= self.keeper.expiry:
            self.keeper.wait_for_lease(self.gate, info)
        return function

    cpdef object conclude(self, CallInfo info):
        if self.gate is not None and self.request is None:
            info.error = Overloaded(
                f"Service {self.gate.name!r} refused {info.name()}, which has not run: "
                f"max_queued={self.gate.limit} calls are waiting already. Try again later."
            )

    cpdef object reply_data(self, CallInfo info):
        return True if self.gate is not None and self.request is None else None

    cpdef object replied(self, CallInfo info):
        if self.request is not None:
            self.gate.unstarted.discard(self.request)
            self.gate.unanswered -= 1
            self.gate.served += 1
            self.request = None


cdef class Gatekeeper(Plugin):
    """`wait_for_lease(gate, info or None)` returns when a call may start, or raises."""

    cdef readonly dict gates  # by replica
    cdef public double expiry  # of the lease
    cdef object wait_for_lease
    cdef Plugin rrefs

    def __init__(self, Plugin rrefs not None, wait_for_lease):
        self.key, self.rrefs, self.wait_for_lease, self.gates = key, rrefs, wait_for_lease, {}

    def admits(self, Request request not None):
        """As it arrives, since a refusal must not wait for a thread. This runs no Python code."""
        request.meta = meta_of(request.message)
        if (data := request.meta.get(key)) is None:
            return True
        cdef Admission admission = self.admission_for(data)
        cdef Gate gate = admission.gate
        request.meta[key] = admission
        if gate is None:
            return True
        if 0 < gate.limit <= len(gate.unstarted) and gate.limit <= gate.count_waiting():
            gate.refused += 1
            return False
        admission.request = request
        gate.unanswered += 1
        gate.unstarted.add(request)
        return True

    cdef Admission admission_for(self, object data):
        cdef Admission admission = Admission.__new__(Admission)
        replica, admission.creation = <tuple?>data
        admission.keeper, admission.gate = self, self.gates.get(replica)
        return admission

    cpdef Interceptor serving(self, CallInfo info, object data):
        cdef Admission admission = data
        cdef tuple subject = admission.gate.data if admission.request is not None else NO_SUBJECT
        if admission.creation is not None:
            subject = subject[0], METHOD, admission.creation
        cdef Interceptor of_rref = self.rrefs.serving(info, subject)
        of_rref.key = self.rrefs.key
        if info.interceptors is None:
            info.interceptors = []
        info.interceptors.append(of_rref)
        return admission


cdef tuple NO_SUBJECT = (None, METHOD, None)
