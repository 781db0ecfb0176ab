"""One call of a group: turns PyTorch's arguments into ucomm's, and runs the communicator's method.

It is compiled because in Python this would take ten times as long as a small collective.
"""

cimport cython
cimport numpy as cnp
from cpython.datetime cimport import_datetime, timedelta, timedelta_days
from cpython.object cimport PyObject_Call

from ucomm.core.buffers.dlpack cimport view_capsule

from bisect import bisect, insort
from functools import partial

import torch
import torch.distributed as dist
from torch.utils.dlpack import to_dlpack

from ucomm.core.arrays.subclasses import plain_view
from ucomm.errors import Error
from ucomm.integrations.torch.streams import StreamWork
from ucomm.integrations.torch.work import Work, backend_error

cnp.import_array()
import_datetime()

cdef object KINDS = dist.ReduceOp.RedOpType
REDUCTIONS = {
    KINDS.SUM: "sum", KINDS.AVG: "mean", KINDS.PRODUCT: "prod", KINDS.MIN: "min", KINDS.MAX: "max",
    KINDS.BAND: "band", KINDS.BOR: "bor", KINDS.BXOR: "bxor",
}
cdef object SUM = KINDS.SUM, Tensor = torch.Tensor, STRIDED = torch.strided, BOOL = torch.bool
cdef set KEYWORDS = {"opts", "op", "root", "timeout"}
cdef set REAL_TYPES = {  # of those that NumPy has
    getattr(torch, name) for name in """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64
        float16 float32 float64""".split()}
cdef set PLAIN_TYPES = REAL_TYPES | {torch.bfloat16, torch.complex64, torch.complex128}


class NeedsDispatch(ValueError):
    """A call has tensors that are not the backend's to move. Nothing has been sent yet.

    ``device`` is theirs, or None for a subclass that PyTorch's dispatcher has to unwrap.
    """

    def __init__(self, name, device):
        what = "of this subclass" if device is None else f"on {device}"
        super().__init__(f"{name}: the group's ucomm backend takes no tensors {what}")
        self.device = device


cdef tuple span_of(flat):
    """Return the first address of a flat array or tensor, and the one after its last."""
    cdef cnp.ndarray array
    cdef Py_ssize_t start, step, itemsize, length = len(flat)
    if type(flat) is cnp.ndarray:
        array = flat
        start, step, itemsize = <size_t>array.data, array.strides[0], cnp.PyArray_ITEMSIZE(array)
    else:
        start, itemsize = flat.data_ptr(), flat.element_size()
        step = flat.stride()[0] * itemsize
    return start, (start + (length - 1) * step + itemsize if length else start)


cdef bint is_block_of(tuple part, tuple whole, Py_ssize_t index) except -1:
    return part[0] == whole[0] + index * (part[1] - part[0]) and part[1] <= whole[1]


cdef bint is_inexact(tensor) except -1:
    return tensor.is_floating_point() or tensor.is_complex()


@cython.final
cdef class Call:
    """The options of one call, and what it writes. Parse its outputs before its inputs.

    A group's methods take an options object, or some of a root, an operator and a timeout.
    A *step* is the positional and the keyword arguments of one call to the communicator.
    """

    cdef readonly object seconds
    cdef readonly bint blocking
    cdef readonly object options  # PyTorch's object, if one was given
    cdef str name
    cdef object backend
    cdef int given_root
    cdef object given_kind
    cdef object device  # of the CUDA tensors, if there are any
    cdef bint has_host_tensor
    cdef list spans  # of the outputs that are written directly; sorted and disjoint
    cdef object latest  # the one that is not in `spans` yet, which spares most calls the search
    cdef list copies  # the other outputs, each with the contiguous copy that is written instead

    def __init__(self, str name, backend, tuple given, dict named):
        self.name, self.backend, self.seconds = name, backend, backend.seconds
        self.given_kind, self.spans, self.copies = SUM, [], []
        if named:
            if unknown := named.keys() - KEYWORDS:
                raise TypeError(f"{name} takes no argument {min(unknown)!r}")
            given += tuple(named.values())
        for option in given:
            if (timeout := getattr(option, "timeout", None)) is not None:
                self.options, self.blocking = option, not getattr(option, "asyncOp", True)
                option = timeout
            if isinstance(option, timedelta):
                if timedelta_days(option) >= 0 and option:  # PyTorch's "unset" is negative
                    self.seconds = option.total_seconds()
            elif isinstance(option, int):
                self.given_root = option
            elif isinstance(option, dist.ReduceOp):
                self.given_kind = option
            elif option is not None:
                raise TypeError(f"{name}: {option!r} is no options object, root, op or timeout")

    @property
    def root(self):
        return getattr(self.options, "rootRank", self.given_root)

    cpdef str operator(self, tensors):
        """Return ucomm's name for the call's ReduceOp on these tensors."""
        cdef bint are_booleans = bool(tensors)
        kind = getattr(self.options, "reduceOp", self.given_kind)
        name = "sum" if kind == SUM else REDUCTIONS.get(kind := getattr(kind, "op", kind))
        if name is None:
            raise ValueError(f"{self.name}: the ucomm backend has no ReduceOp.{kind.name}")
        for tensor in tensors:
            if (dtype := tensor.dtype) not in PLAIN_TYPES:
                raise TypeError(f"{self.name} cannot reduce {dtype}")
            are_booleans &= dtype is BOOL
        return "lor" if are_booleans and name == "sum" else name

    # Tensors

    cpdef only(self, tensors):
        """Unwrap a list of one item. PyTorch's API once had an item for each GPU of a process."""
        if type(tensors) is not list and isinstance(tensors, Tensor):
            return tensors
        if len(tensors) != 1:
            raise ValueError(f"{self.name} takes one tensor for each process, not {len(tensors)}")
        return tensors[0]

    def per_rank(self, tensors):
        """Return a list with a tensor for each rank, unwrapping a list of that list."""
        size = self.backend.comm.size
        if tensors and not isinstance(tensors[0], Tensor):
            tensors = self.only(tensors)
        if len(tensors) != size:
            raise ValueError(
                f"{self.name} needs a tensor for each of the {size} ranks, but got {len(tensors)}")
        return tensors

    cpdef bint admit(self, tensor, bint is_copied) except -1:
        """Return whether a tensor is on the CPU. Raise `NeedsDispatch` unless it is ours to move.

        ``is_copied`` says that PyTorch will read it, and so must wait for calls that write to it.
        """
        if type(tensor) is not Tensor and tensor._python_dispatch:
            if hasattr(tensor, "to_local"):  # whose own refusal names no cause
                raise TypeError(
                    f"{self.name} takes plain tensors, not a {type(tensor).__name__}; "
                    "pass the one inside it, such as to_local()")
            raise NeedsDispatch(self.name, None)
        if tensor.is_cpu and "cpu" in self.backend.devices:
            self.has_host_tensor = True
            return True
        if not (tensor.is_cuda and "cuda" in self.backend.devices):
            raise NeedsDispatch(self.name, tensor.device)
        streams = self.backend.streams
        if self.device is None:
            self.device = streams.device = tensor.device
        elif tensor.device != self.device:
            raise ValueError(f"{self.name}: the tensors are on {self.device} and {tensor.device}")
        if streams.pending:
            streams.await_writers(tensor, is_copied or not tensor.is_contiguous())
        return False

    cpdef flatten(self, tensor, bint is_copied=False):
        """Return a tensor's items in one dimension, since PyTorch matches by size, not by shape.

        Unless ``is_copied``, that is a NumPy view where one will do, which ucomm parses fastest.
        ``tensor.numpy()`` would forbid resizing the storage for ever, which FSDP does.
        """
        cdef cnp.ndarray array
        cdef bint is_bfloat16
        if tensor.layout is not STRIDED:
            raise TypeError(f"{self.name} takes no sparse tensors; only all_reduce does")
        cdef bint is_cpu = self.admit(tensor, is_copied)
        if type(tensor) is not Tensor:
            tensor = plain_view(tensor)
        if is_cpu and not is_copied and tensor.dtype in REAL_TYPES and not tensor.is_neg():
            # Meanwhile the program may give the tensor other memory.
            owner = tensor if self.blocking else tensor.data
            array = view_capsule(to_dlpack(owner), owner, &is_bfloat16)
            if array.ndim == 1:
                return array
            if cnp.PyArray_IS_C_CONTIGUOUS(array):
                return cnp.PyArray_Ravel(array, cnp.NPY_CORDER)
        tensor = tensor.data  # as on Gloo, autograd is not told of a write
        if tensor.dim() != 1:
            tensor = tensor.reshape(-1)
        return tensor if tensor.dtype in PLAIN_TYPES else tensor.contiguous().view(torch.uint8)

    def output(self, tensor):
        """Flatten a tensor that is to be written, or else a copy that is written back later."""
        if tensor.layout is not STRIDED or tensor.is_contiguous() or (
                tensor.dim() == 1 and tensor.dtype in PLAIN_TYPES):
            flat = self.flatten(tensor)
            if not self.is_written(flat):
                self.latest = flat
                return flat
        self.admit(tensor, True)
        tensor = tensor.data
        self.copies.append(
            (tensor, tensor.clone() if tensor.is_contiguous() else tensor.contiguous()))
        return self.flatten(self.copies[len(self.copies) - 1][1])

    def input(self, tensor, out=None, Py_ssize_t block=0):
        """Flatten a tensor that is to be read, or a copy if an output overlaps it.

        It is used in place if the smaller of it and ``out`` is that ``block`` of the other.
        """
        flat = self.flatten(tensor)
        if not self.is_written(flat):
            return flat
        if out is not None:
            span, other = span_of(flat), span_of(out)
            if is_block_of(span, other, block) or is_block_of(other, span, block):
                return flat
        return self.flatten(tensor, True).clone()

    cdef bint is_written(self, flat) except -1:
        """Whether it lies, even in part, between the ends of an output."""
        if self.latest is not None and len(self.latest):
            insort(self.spans, span_of(self.latest))
        self.latest = None
        if not (self.spans and len(flat)):
            return False
        start, end = span_of(flat)
        cdef Py_ssize_t before = bisect(self.spans, (end,))
        return before > 0 and start < self.spans[before - 1][1]

    def require_multiple(self, whole, block):
        """Raise unless ``whole`` holds exactly one tensor like ``block`` for each rank."""
        size = self.backend.comm.size
        if whole.dtype != block.dtype:
            raise TypeError(f"{self.name}: the tensors are of {whole.dtype} and {block.dtype}")
        if whole.numel() != size * block.numel():
            raise ValueError(
                f"{self.name}: one tensor has {block.numel()} elements, so with {size} ranks the "
                f"other needs {size * block.numel()}, not {whole.numel()}")

    def counts(self, tensor, flat, rows):
        """Convert each rank's number of rows to elements of ``flat``. No rows mean equal shares."""
        size, length = self.backend.comm.size, tensor.shape[0] if tensor.dim() else 1
        if not len(rows):
            if length % size:
                raise ValueError(f"{self.name}: {length} rows cannot be split among {size} ranks")
            rows = [length // size] * size
        if len(rows) != size or sum(rows) != length or min(rows) < 0:
            raise ValueError(
                f"{self.name}: the split sizes are {list(rows)}, but must be {size} counts that "
                f"add up to the tensor's {length} rows")
        return [int(count) * (len(flat) // max(length, 1)) for count in rows]

    # Running

    cpdef run(self, str collective, list steps, outputs, finish=None):
        """Call one of the communicator's collectives once for each step, and return the work."""
        cdef dict named
        backend, stream = self.backend, self.begin()
        if finish is None and self.copies:
            finish = self._write_back
        try:
            if not self.blocking:
                results = call_steps(getattr(backend.comm, f"i{collective}"), steps, stream)
                work = self.work(stream, outputs, results, finish, backend.future_thread, None)
                if stream is not None:
                    work.add_to_pending()
                elif finish is not None:
                    work.finish_unattended(backend.unfinished)
                return work
            if stream is not None:
                backend.streams.await_pending(self.seconds)  # which runs on another stream
            for _, named in steps:
                named["timeout"] = self.seconds
            results = call_steps(getattr(backend.comm, collective), steps, stream)
            if finish is not None:
                finish(results)
        except Error as error:
            raise backend_error(error) from error
        if stream is None:
            return backend.done
        return StreamWork(backend.streams, stream, list(outputs))

    def reduce(self, str collective, list steps, outputs, bint has_result=True):
        """`run` a reduction with the call's operator."""
        cdef dict named
        operator, finish = self.operator(outputs), None
        if operator == "mean" and not all([is_inexact(tensor) for tensor in outputs]):
            operator, finish = "sum", partial(self._divide, outputs if has_result else ())
        for _, named in steps:
            named["op"] = operator
        return self.run(collective, steps, outputs, finish)

    def start_message(self, str method, tuple step, tensors):
        """Start a send or a receive, and return the work."""
        stream, finish = self.begin(), self._write_back if self.copies else None
        try:
            requests = call_steps(getattr(self.backend.comm, method), [step], stream)
        except Error as error:
            raise backend_error(error) from error
        work = self.work(stream, tensors, requests, finish, None, step[1].get("status"))
        if finish is not None and stream is None:
            work.finish_unattended(set())
        return work

    cdef begin(self):
        """Count the call. Return the current stream of the CUDA tensors' device, or None."""
        self.backend.calls += 1
        if self.device is None:
            return None
        if self.has_host_tensor:
            raise ValueError(f"{self.name}: the tensors are on {self.device} and cpu")
        return torch.cuda.current_stream(self.device)

    cdef work(self, stream, outputs, list requests, finish, future_thread, status):
        """Wrap requests that have started, on the CPU or on a stream."""
        common = list(outputs), requests, self.seconds, finish
        if stream is None:
            work = Work(*common, future_thread, status)
        else:
            copies = [copy for _, copy in self.copies]
            work = StreamWork(self.backend.streams, stream, *common, copies, future_thread, status)
        work.register_in_flight()
        return work

    def _write_back(self, results):
        with torch.inference_mode():  # the thread may differ from the caller's
            for tensor, copy in self.copies:
                tensor.copy_(copy)

    def _divide(self, outputs, results):
        """Turn sums into averages, which for integers are rounded towards zero."""
        self._write_back(results)
        with torch.inference_mode():
            for tensor in outputs:
                tensor.div_(
                    self.backend.comm.size, rounding_mode=None if is_inexact(tensor) else "trunc")


cdef list call_steps(method, list steps, stream):
    cdef list results = []
    cdef dict named
    for given, named in steps:
        if stream is not None:
            named["stream"] = stream
        results.append(PyObject_Call(method, given, named))
    return results
