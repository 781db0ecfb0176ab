cimport numpy as cnp


cdef cnp.ndarray view_capsule(capsule, exporter, bint* is_bfloat16, bint on_device=*)
cdef object export_capsule(exporter)
cdef object make_capsule(
    cnp.ndarray view, bint bfloat16, tuple device, bint versioned, bint writable, owner)
