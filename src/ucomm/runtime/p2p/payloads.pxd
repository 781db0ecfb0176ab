from ucomm.collectives.tasks.team cimport Team
from ucomm.core.worker.request cimport Request
from ucomm.runtime.p2p.requests cimport Status


cdef enum:
    NO_WAIT = 0  # as a deadline: return the request, which the caller must hold or release

cdef object send_payload(Team team, x, dest, tag, stream, double deadline, str call)
cdef object receive_payload(Team team, source, tag, out, status, stream, double deadline, str call)
cdef object sendrecv_payload(Team team, x, dest, source, tag, out, status, stream, double deadline)
cdef Status probe_payload(Team team, source, tag, bint block, double deadline)


cdef inline Request start_sending(Team team, x, dest, tag, str call, stream=None):
    return <Request>send_payload(team, x, dest, tag, stream, NO_WAIT, call)


cdef inline Request start_receiving(Team team, source, tag, out, status, str call, stream=None):
    return <Request>receive_payload(team, source, tag, out, status, stream, NO_WAIT, call)
