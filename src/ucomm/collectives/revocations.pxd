from libc.stdint cimport int64_t

from ucomm.collectives.signature cimport Signature
from ucomm.collectives.team cimport Team
from ucomm.core.request cimport Request


cdef object revocation_error(Team team, const Signature* call, int64_t sequence, Request witness)
