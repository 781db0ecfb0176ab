from ucomm.collectives.tasks.team cimport Team
from ucomm.core.worker.request cimport Request
from ucomm.runtime.p2p.requests cimport Status


cdef int send_payload(Team team, x, dest, tag, stream, double deadline, str call) except -1
cdef object receive_payload(Team team, source, tag, out, status, stream, double deadline, str call)
cdef object sendrecv_payload(Team team, x, dest, source, tag, out, status, stream, double deadline)
cdef Request start_sending(Team team, x, dest, tag, str call, stream=*)
cdef Request start_receiving(Team team, source, tag, out, status, str call, stream=*)
cdef Request start_sendrecv(Team team, x, dest, source, tag, out, status, stream)
cdef Status probe_payload(Team team, source, tag, bint block, double deadline)
