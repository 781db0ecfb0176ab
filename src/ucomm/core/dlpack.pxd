cimport numpy as cnp


cdef cnp.ndarray view_capsule(capsule, exporter, bint* is_bfloat16, bint on_device=*)
cdef object export_capsule(exporter)
