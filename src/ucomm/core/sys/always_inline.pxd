# A module that cimports this has every `cdef inline` function inlined.
#
# Cython's error handling makes even a short function too large for the C compiler's taste, and
# each call that remains costs about 30 instructions. That matters on the few paths that take
# only a few hundred in all.

cdef extern from *:
    """
    #undef CYTHON_INLINE
    #define CYTHON_INLINE inline __attribute__((always_inline))
    """
