"""Reads and writes DLPack capsules, old and versioned. NumPy's own code has no bfloat16."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport (
    PyCapsule_Destructor, PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyCapsule_SetName)
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from ucomm.core.arrays.host_arrays import device_refusal, dlpack_capsule

cnp.import_array()

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil
    bint is_capsule_of "PyCapsule_IsValid"(PyObject* capsule, const char* name)
    void* capsule_pointer "PyCapsule_GetPointer"(PyObject* capsule, const char* name)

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
@cython.internal
cdef class ImportedTensor:
    """A consumed DLPack tensor, which keeps the exporter's memory until the view is gone."""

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
    return dlpack_capsule(exporter)


cdef cnp.ndarray view_capsule(capsule, exporter, bint* is_bfloat16, bint on_device=False):
    """Consume the capsule. Returns None for an item type that NumPy cannot stand in for."""
    cdef ImportedTensor imported = ImportedTensor.__new__(ImportedTensor)
    cdef bint writable
    cdef Tensor* tensor
    try:
        tensor = tensor_in(capsule, exporter, &writable)
    finally:
        if PyCapsule_IsValid(capsule, "dltensor"):
            imported.old = <Managed*>PyCapsule_GetPointer(capsule, "dltensor")
            PyCapsule_SetName(capsule, "used_dltensor")
        elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
            imported.versioned = <VersionedManaged*>PyCapsule_GetPointer(
                capsule, "dltensor_versioned")
            PyCapsule_SetName(capsule, "used_dltensor_versioned")
    require_readable(tensor, exporter, on_device)
    numpy_type = NUMPY_TYPES.get((tensor.type_code, tensor.bits))
    if numpy_type is None or tensor.lanes != 1:
        return None
    is_bfloat16[0] = tensor.type_code == BFLOAT
    return view_tensor(tensor, exporter, numpy_type, writable, imported)


def borrow_capsule(capsule, exporter):
    """Return a view that holds the capsule unconsumed, and whether it is of bfloat16.

    Items that NumPy has no type for are raw bytes.
    """
    cdef bint writable
    cdef Tensor* tensor = tensor_in(capsule, exporter, &writable)
    require_readable(tensor, exporter, True)
    numpy_type = NUMPY_TYPES.get((tensor.type_code, tensor.bits))
    if numpy_type is None or tensor.lanes != 1:
        # A complex long double has more bits than DLPack can count, so it comes as two lanes.
        numpy_type = {(2, 128, 1): cnp.NPY_LONGDOUBLE, (2, 128, 2): cnp.NPY_CLONGDOUBLE}.get(
            (tensor.type_code, tensor.bits, tensor.lanes), cnp.NPY_VOID)
    view = view_tensor(tensor, exporter, numpy_type, writable, (capsule, exporter))
    return view, tensor.type_code == BFLOAT and numpy_type != cnp.NPY_VOID


cdef Tensor* tensor_in(capsule, exporter, bint* writable) except NULL:
    cdef VersionedManaged* versioned
    writable[0] = True
    if PyCapsule_IsValid(capsule, "dltensor"):
        return &(<Managed*>PyCapsule_GetPointer(capsule, "dltensor")).tensor
    cdef str name = type(exporter).__name__
    if not PyCapsule_IsValid(capsule, "dltensor_versioned"):
        raise BufferError(f"{name}.__dlpack__ returned {capsule!r}, not a fresh DLPack capsule")
    versioned = <VersionedManaged*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    if versioned.major != 1:
        raise BufferError(f"{name} exports DLPack {versioned.major}, not version 1")
    writable[0] = not versioned.flags & (READ_ONLY | IS_A_COPY)
    return &versioned.tensor


cdef int require_readable(const Tensor* tensor, exporter, bint on_device) except -1:
    if tensor.device_type not in (HOST, PINNED_HOST) and not (
            on_device and tensor.device_type in (CUDA, MANAGED)):
        raise device_refusal(exporter)
    if not 0 <= tensor.ndim <= MAX_DIMS or (tensor.ndim and tensor.shape == NULL):
        raise BufferError(
            f"{type(exporter).__name__} exports a DLPack tensor without a valid shape")
    return 0


cdef cnp.ndarray view_tensor(Tensor* tensor, exporter, int numpy_type, bint writable, owner):
    cdef int itemsize = max(1, (tensor.bits * tensor.lanes + 7) // 8)
    cdef cnp.npy_intp[MAX_DIMS] strides
    cdef bint empty = False
    cdef int axis
    for axis in range(tensor.ndim):
        if tensor.shape[axis] < 0:
            raise BufferError(
                f"{type(exporter).__name__} exports a DLPack tensor with a negative dimension")
        empty |= tensor.shape[axis] == 0
        if tensor.strides != NULL:
            strides[axis] = tensor.strides[axis] * itemsize
    if tensor.data == NULL and not empty:
        raise BufferError(
            f"{type(exporter).__name__} exports a DLPack tensor that has items but no memory")
    cdef cnp.ndarray view = cnp.PyArray_New(
        cnp.ndarray, tensor.ndim, <cnp.npy_intp*>tensor.shape, numpy_type,
        NULL if tensor.strides == NULL else &strides[0],
        <char*>tensor if empty else <char*>tensor.data + tensor.byte_offset, itemsize,
        cnp.NPY_ARRAY_WRITEABLE if writable else 0, <object>NULL)
    cnp.set_array_base(view, owner)
    return view


# Writing

cdef struct Export:  # the shape and the strides follow
    Managed old
    VersionedManaged versioned
    void* owner


cdef void free_export(Export* export) noexcept nogil:
    """Free an export. Consumers call this from any thread, and even after Python has ended."""
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>export.owner)
    free(export)


cdef void delete_old(Managed* managed) noexcept nogil:
    free_export(<Export*>managed.context)


cdef void delete_versioned(VersionedManaged* managed) noexcept nogil:
    free_export(<Export*>managed.context)


cdef void delete_unless_consumed(PyObject* capsule) noexcept:
    if is_capsule_of(capsule, "dltensor"):
        delete_old(<Managed*>capsule_pointer(capsule, "dltensor"))
    elif is_capsule_of(capsule, "dltensor_versioned"):
        delete_versioned(<VersionedManaged*>capsule_pointer(capsule, "dltensor_versioned"))


cdef object make_capsule(
        cnp.ndarray view, bint bfloat16, tuple device, bint versioned, bint writable, owner):
    """Export the view's memory in a capsule, which keeps ``owner`` until its consumer is done."""
    cdef int64_t itemsize = cnp.PyArray_ITEMSIZE(view)
    cdef int axis
    code = BFLOAT if bfloat16 else {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}.get(view.dtype.kind)
    if (code, 8 * itemsize) not in NUMPY_TYPES or not view.dtype.isnative:
        raise BufferError(f"DLPack cannot describe items of dtype {view.dtype}")
    if any([view.strides[axis] % itemsize for axis in range(view.ndim)]):
        raise BufferError("DLPack cannot describe strides that are no whole number of items")
    if not (writable or versioned):
        raise BufferError("only DLPack 1.0 and later can describe read-only memory")
    cdef Export* export = <Export*>calloc(1, sizeof(Export) + 2 * view.ndim * sizeof(int64_t))
    if export == NULL:
        raise MemoryError()
    cdef Tensor* tensor = &export.versioned.tensor if versioned else &export.old.tensor
    tensor.data = view.data if cnp.PyArray_SIZE(view) else NULL
    tensor.device_type, tensor.device_id = device
    tensor.ndim, tensor.type_code, tensor.bits, tensor.lanes = view.ndim, code, 8 * itemsize, 1
    tensor.shape = <int64_t*>(export + 1)
    tensor.strides = tensor.shape + view.ndim
    for axis in range(view.ndim):
        tensor.shape[axis], tensor.strides[axis] = view.shape[axis], view.strides[axis] // itemsize
    export.old.context = export.versioned.context = export
    export.old.deleter = delete_old
    export.versioned.deleter = delete_versioned
    export.versioned.major = 1
    export.versioned.flags = 0 if writable else READ_ONLY
    Py_INCREF(owner)
    export.owner = <void*>owner
    if versioned:
        return PyCapsule_New(
            &export.versioned, "dltensor_versioned", <PyCapsule_Destructor>delete_unless_consumed)
    return PyCapsule_New(&export.old, "dltensor", <PyCapsule_Destructor>delete_unless_consumed)
