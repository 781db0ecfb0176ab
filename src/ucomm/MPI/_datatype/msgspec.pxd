from ucomm.core.datatype.view cimport BufferView
from ucomm.MPI._datatype.msgbuffer cimport MessageSpec


cdef object parse_send(BufferView* view, spec)
cdef object parse_receive(BufferView* view, spec)
cdef object parse_whole(BufferView* view, MessageSpec* message, spec, bint writable)
cdef object parse_message(MessageSpec* message, spec, bint writable, int blocks)
cdef object parse_message_v(MessageSpec* message, spec, bint writable, int blocks)
cdef object parse_message_w(MessageSpec* message, spec, bint writable, int blocks)
