"""Reads DLPack capsules, old and versioned, as NumPy views. NumPy's reader has no bfloat16."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_SetName
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from ucomm.core.arrays import device_refusal

cnp.import_array()

cdef enum:
    HOST = 1
    CUDA = 2
    PINNED_HOST = 3
    MANAGED = 13
    READ_ONLY = 1
    IS_A_COPY = 2
    BFLOAT = 4
    MAX_DIMS = 64

cdef struct Tensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t type_code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in items; NULL means C order
    uint64_t byte_offset

cdef struct Managed:
    Tensor tensor
    void* context
    void (*deleter)(Managed*) noexcept

cdef struct VersionedManaged:
    uint32_t major
    uint32_t minor
    void* context
    void (*deleter)(VersionedManaged*) noexcept
    uint64_t flags
    Tensor tensor

cdef dict NUMPY_TYPES = {
    (0, 8): cnp.NPY_INT8, (0, 16): cnp.NPY_INT16, (0, 32): cnp.NPY_INT32, (0, 64): cnp.NPY_INT64,
    (1, 8): cnp.NPY_UINT8, (1, 16): cnp.NPY_UINT16, (1, 32): cnp.NPY_UINT32,
    (1, 64): cnp.NPY_UINT64, (2, 16): cnp.NPY_FLOAT16, (2, 32): cnp.NPY_FLOAT32,
    (2, 64): cnp.NPY_FLOAT64, (BFLOAT, 16): cnp.NPY_UINT16, (5, 64): cnp.NPY_COMPLEX64,
    (5, 128): cnp.NPY_COMPLEX128, (6, 8): cnp.NPY_BOOL,
}


@cython.final
cdef class Lease:
    """Keeps the exporter's memory until the view is gone."""

    cdef Managed* old
    cdef VersionedManaged* versioned

    def __dealloc__(self):
        if self.old != NULL and self.old.deleter != NULL:
            self.old.deleter(self.old)
        if self.versioned != NULL and self.versioned.deleter != NULL:
            self.versioned.deleter(self.versioned)


cdef object export_capsule(exporter):
    if hasattr(exporter, "__dlpack_device__"):
        if exporter.__dlpack_device__()[0] not in (HOST, PINNED_HOST):
            raise device_refusal(exporter)
    try:
        return exporter.__dlpack__(max_version=(1, 0))
    except TypeError:
        return exporter.__dlpack__()


cdef cnp.ndarray view_capsule(capsule, exporter, bint* is_bfloat16, bint on_device=False):
    """Consume the capsule. Returns None for an item type that NumPy cannot stand in for."""
    cdef Lease lease = Lease.__new__(Lease)
    cdef Tensor* tensor
    cdef bint writable = True
    cdef str name = type(exporter).__name__
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        lease.versioned = <VersionedManaged*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        if lease.versioned.major != 1:
            raise BufferError(f"{name} exports DLPack {lease.versioned.major}, not version 1")
        tensor = &lease.versioned.tensor
        writable = not lease.versioned.flags & (READ_ONLY | IS_A_COPY)
    elif PyCapsule_IsValid(capsule, "dltensor"):
        lease.old = <Managed*>PyCapsule_GetPointer(capsule, "dltensor")
        PyCapsule_SetName(capsule, "used_dltensor")
        tensor = &lease.old.tensor
    else:
        raise BufferError(f"{name}.__dlpack__ returned {capsule!r}, not a fresh DLPack capsule")

    if tensor.device_type not in (HOST, PINNED_HOST) and not (
            on_device and tensor.device_type in (CUDA, MANAGED)):
        raise device_refusal(exporter)
    if not 0 <= tensor.ndim <= MAX_DIMS or (tensor.ndim and tensor.shape == NULL):
        raise BufferError(f"{name} exports a DLPack tensor without a valid shape")
    numpy_type = NUMPY_TYPES.get((tensor.type_code, tensor.bits))
    if numpy_type is None or tensor.lanes != 1:
        return None
    is_bfloat16[0] = tensor.type_code == BFLOAT

    cdef cnp.npy_intp[MAX_DIMS] strides
    cdef bint empty = False
    cdef int axis
    for axis in range(tensor.ndim):
        if tensor.shape[axis] < 0:
            raise BufferError(f"{name} exports a DLPack tensor with a negative dimension")
        empty |= tensor.shape[axis] == 0
        if tensor.strides != NULL:
            strides[axis] = tensor.strides[axis] * (tensor.bits // 8)
    if tensor.data == NULL and not empty:
        raise BufferError(f"{name} exports a DLPack tensor that has items but no memory")
    cdef cnp.ndarray view = cnp.PyArray_New(
        cnp.ndarray, tensor.ndim, <cnp.npy_intp*>tensor.shape, numpy_type,
        NULL if tensor.strides == NULL else &strides[0],
        <char*>tensor if empty else <char*>tensor.data + tensor.byte_offset, 0,
        cnp.NPY_ARRAY_WRITEABLE if writable else 0, <object>NULL)
    cnp.set_array_base(view, lease)
    return view
