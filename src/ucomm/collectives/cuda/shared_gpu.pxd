from libc.stdint cimport int64_t

from ucomm.collectives.cuda.operands cimport Operands
from ucomm.core.cuda.handoff cimport Handoff
from ucomm.core.cuda.ipc cimport IpcOffer


cdef int choose_staged(Operands operands, bint is_local) except -1
cdef IpcOffer offer_of(Operands operands, bint is_local)
cdef bint lead_round(Operands operands, Handoff handoff, list messages, int64_t round,
                     int64_t rounds) except -1
