from ucomm.core.datatype.view cimport Part
from ucomm.MPI._datatype.msgbuffer cimport MessageSpec


cdef object parse_send(Part* part, spec)
cdef object parse_receive(Part* part, spec)
cdef object parse_whole(Part* part, MessageSpec* message, spec, bint writable)
cdef object parse_message(MessageSpec* message, spec, bint writable, int blocks)
cdef object parse_message_v(MessageSpec* message, spec, bint writable, int blocks)
cdef object parse_message_w(MessageSpec* message, spec, bint writable, int blocks)
