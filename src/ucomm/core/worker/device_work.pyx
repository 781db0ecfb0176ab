"""The errand that gives an engine's streams their delegates; see ``streams``."""

cimport cython
from cpython.ref cimport Py_INCREF

from ucomm.core.p2p.device_pipeline cimport Delegation, Errand, claim_delegation, end_delegation
from ucomm.core.transport.engine cimport PENDING, Engine, lock, unlock, unlock_after_change
from ucomm.core.worker.request cimport NEVER, Request, wait_for

import weakref

cdef object start_delegate = None


@cython.final
cdef class Delegating(Request):
    """What ``collect`` finds among the finished requests while a stream wants a delegate."""

    cdef Errand errand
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
        self.errand.operation.holder = <void*>self
        self.errand.is_due = False
        unlock_after_change(self.engine)

    cdef int delegate(self, Delegation* delegation) except -1:
        global start_delegate
        try:
            self.latest_worker = weakref.ref((<Request>delegation.transfer.request).worker)
            if start_delegate is None:
                from ucomm.core.cuda.delegates import start_delegate
        except BaseException:
            lock(self.engine)
            end_delegation(delegation, PENDING)
            unlock_after_change(self.engine)
            raise
        start_delegate(<size_t>delegation)
        return 0

    def await_delegates(self):
        """Before a rank leaves, since nothing is collected from then on."""
        cdef NoDelegates condition = NoDelegates.__new__(NoDelegates)
        condition.worker, condition.errand = self.latest_worker(), &self.errand
        wait_for(condition, NEVER)


@cython.final
cdef class NoDelegates(Request):
    cdef const Errand* errand

    cdef bint is_met(self) except -1:
        return not self.errand.claimed

    cdef str describe(self):
        return "its leaving, with device arrays still being copied"


def new_errand(size_t engine):
    """The address of an ``Errand`` for this engine. Like that, it is never freed."""
    cdef Delegating delegating = Delegating.__new__(Delegating)
    delegating.engine = <Engine*>engine
    delegating.errand.owner = <void*>delegating
    Py_INCREF(delegating)
    delegating.prepare()
    return <size_t>&delegating.errand
