# Hides this thread's CUDA contexts from UCX while it maps host memory; see the header.

cdef extern from "ucx/cuda_contexts.h" nogil:
    ctypedef struct HiddenContexts:
        pass
    void hide_cuda_contexts(HiddenContexts* hidden)
    void restore_cuda_contexts(HiddenContexts* hidden)
