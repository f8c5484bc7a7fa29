"""What the caller and the callee keep about one incarnation of another worker."""

cimport cython

from rpcfast._rpc.tuning cimport SMALL_CALL_BYTES, SMALL_CALLS_SHARE

from rpcfast._config.worker_info import FIRST_CLIENT_RANK
from rpcfast._runtime.future import try_set_result
from rpcfast.errors import WorkerLost


cdef class Account:
    """The bytes of our unanswered calls."""


@cython.final
cdef class Epoch:
    """The time from one delivery of code to the next. Each message that arrives in it holds it.

    `kept` has what later deliveries have dropped, and the next epoch's list.
    """

    @property
    def is_complete(self):
        return self.message is None or self.message.transfer is None

    def keep_for_earlier(self, dropped):
        if self.before is not None:
            self.before.kept.append(dropped)

    def finish(self):
        self.before, self.is_applied = None, True
        try_set_result(self.applied, None)


cdef class ExchangeState:
    """The part of an Exchange that each call looks at.

    `sent` has the ids of what the peer holds of ours, and `uses` what we hold of its own. The
    `required` modules were those of its `catalog` when the count of changes read `required_at`.
    """

    def __init__(self):
        self.sent, self.uses, self.required, self.required_at = {}, {}, set(), -1


cdef class Peer:
    """`awaited` counts our calls to it that someone may wait for; `busy`, its calls that are
    queued or hold a thread here."""

    def __init__(self, Link link, uid, info, manifest):
        self.link = link
        self.info = info
        self.name = info.name
        self.rank = info.id
        self.uid = uid
        self.manifest = manifest
        self.deliveries = []
        self.outer_account = Account.__new__(Account)
        self.nested_accounts = {}
        self.requests = {}
        self.unstarted = {}

    @property
    def is_client(self):
        return self.rank >= FIRST_CLIENT_RANK

    def mark_lost(self, str reason not None, bint by_us=False):
        """`by_us` is for when this worker is the one that has gone."""
        self.is_cut_off = by_us
        self.lost_because = reason

    cpdef object lost_error(self, str what="The call"):
        if self.is_cut_off:
            text = f"{what} cannot reach worker {self.name!r}: {self.lost_because}."
        else:
            reason = self.lost_because or "it is leaving the group"
            text = f"{what} failed because worker {self.name!r} is gone: {reason}."
        return WorkerLost(text, worker=self.name)

    cdef Account account(self, unsigned int depth):
        """Each depth of nesting has its own allowance, so a call never waits for room that is
        held by the calls which are waiting for it."""
        if not depth:
            return self.outer_account
        account = self.nested_accounts.get(depth)
        if account is None:
            account = self.nested_accounts.setdefault(depth, Account.__new__(Account))
        return account

    cdef int charge(self, unsigned int depth, long long size) except -1:
        cdef Account account = self.account(depth)
        account.total += size
        if -SMALL_CALL_BYTES <= size <= SMALL_CALL_BYTES:
            account.small += size
        if depth and not account.total:
            self.nested_accounts.pop(depth, None)
        return 0

    cdef bint has_room(self, unsigned int depth, size_t size, size_t window) except -1:
        """A call may overshoot the window, so none is too large for it. Small calls have a
        little more to themselves, so that they pass large ones."""
        cdef Account account = self.nested_accounts.get(depth) if depth else self.outer_account
        if account is None or account.total < window:
            return True
        return size <= SMALL_CALL_BYTES and account.small < window // SMALL_CALLS_SHARE
