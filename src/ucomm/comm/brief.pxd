from ucomm.collectives.team cimport Team


cdef bint send_briefly(Team team, x, dest, tag) except -1
cdef bint receive_briefly(Team team, source, tag, out) except -1
