"""Device memory that belongs to no array library."""

cimport cython

from ucomm.core.cuda.driver cimport Device, cuda, current_ordinal, device_at, require

from sys import is_finalizing

from ucomm.core.arrays import device_arrays
from ucomm.core.cuda import driver


@cython.final
cdef class DeviceBytes:
    """Zeroed memory on the current device that belongs to no array library."""

    cdef Device device
    cdef char* data
    cdef Py_ssize_t nbytes

    def __init__(self, Py_ssize_t nbytes):
        self.device = device_at(current_ordinal())
        self.nbytes = nbytes
        if nbytes:
            with self.device:
                require(cuda.allocate(&self.data, nbytes), "cuMemAlloc")
                require(cuda.memset_async(self.data, 0, nbytes, self.device.gpu.stream),
                        "cuMemsetD8Async")
                require(cuda.sync_stream(self.device.gpu.stream), "cuStreamSynchronize")

    def __del__(self):
        if self.data != NULL and not is_finalizing():
            with self.device:
                driver.call("cuMemFree", <size_t>self.data)

    @property
    def __cuda_array_interface__(self):
        """Describe the memory, with CuPy's current stream as the one most likely to write it."""
        stream = device_arrays.current_streams(self.device.gpu.ordinal).get("cupy")
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1",
                "data": (<size_t>self.data, False),
                "stream": getattr(stream, "ptr", 0) or device_arrays.LEGACY_STREAM}
