"""Starts the delegates of an engine's device messages; see ``p2p/delegation.pxd``."""

cimport cython
from cpython.ref cimport Py_INCREF

from ucomm.core.p2p.delegation cimport claim_delegation, end_delegation
from ucomm.core.p2p.pipeline_state cimport DelegateStarter, Delegation
from ucomm.core.transport.engine cimport PENDING, Engine, lock, unlock, unlock_after_change
from ucomm.core.worker.request cimport NEVER, Request, wait_for

import weakref

cdef object start_delegate = None


@cython.final
cdef class Delegating(Request):
    """A dummy request, which the engine lists as finished when a pipeline wants a delegate."""

    cdef DelegateStarter starter
    cdef Engine* engine
    cdef object latest_worker  # a weak reference, since this lasts as long as the engine

    cdef int finished(self) except -1:
        cdef Delegation* delegation
        try:
            while True:
                lock(self.engine)
                delegation = claim_delegation(self.engine)
                unlock(self.engine)
                if delegation == NULL:
                    return 0
                self.delegate(delegation)
        finally:
            self.prepare()

    cdef void prepare(self) noexcept:
        Py_INCREF(self)  # for `collect` to give up
        lock(self.engine)
        self.starter.operation.holder = <void*>self
        self.starter.is_due = False
        unlock_after_change(self.engine)

    cdef int delegate(self, Delegation* delegation) except -1:
        global start_delegate
        try:
            self.latest_worker = weakref.ref((<Request>delegation.transfer.request).worker)
            if start_delegate is None:
                from ucomm.core.cuda.messages import start_delegate
        except BaseException:
            lock(self.engine)
            end_delegation(delegation, PENDING)
            unlock_after_change(self.engine)
            raise
        start_delegate(<size_t>delegation)
        return 0

    def await_delegates(self):
        """Wait for the running delegates. A rank that leaves collects no requests afterwards."""
        cdef NoDelegates condition = NoDelegates.__new__(NoDelegates)
        condition.worker, condition.starter = self.latest_worker(), &self.starter
        wait_for(condition, NEVER)


@cython.final
cdef class NoDelegates(Request):
    cdef const DelegateStarter* starter

    cdef bint is_met(self) except -1:
        return not self.starter.claimed

    cdef str describe(self):
        return "its leaving, with device arrays still being copied"


def new_starter(size_t engine):
    """Return the address of a new ``DelegateStarter``. Like its engine, it is never freed."""
    cdef Delegating delegating = Delegating.__new__(Delegating)
    delegating.engine = <Engine*>engine
    delegating.starter.owner = <void*>delegating
    Py_INCREF(delegating)
    delegating.prepare()
    return <size_t>&delegating.starter
