"""Turns the arguments of PyTorch's calls into ucomm's."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.dlpack import to_dlpack

from ucomm.core.arrays.subclasses import plain_view
from ucomm.core.buffers.dlpack import borrow_capsule
from ucomm.integrations.torch.streams import GroupStreams

_KINDS = dist.ReduceOp.RedOpType
REDUCTIONS = {
    _KINDS.SUM: "sum",
    _KINDS.AVG: "mean",
    _KINDS.PRODUCT: "prod",
    _KINDS.MIN: "min",
    _KINDS.MAX: "max",
    _KINDS.BAND: "band",
    _KINDS.BOR: "bor",
    _KINDS.BXOR: "bxor",
}
_KEYWORDS = {"opts", "op", "root", "timeout"}
_SUM = _KINDS.SUM
COMMON_TYPES = {torch.float16, torch.float32, torch.float64, torch.int32, torch.int64}
_PLAIN_TYPES = frozenset(
    getattr(torch, name)
    for name in """bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64
        complex128 uint16 uint32 uint64""".split()  # noqa: SIM905
    if hasattr(torch, name)
)


class NeedsDispatch(ValueError):
    """A call has tensors that are not the backend's to move. Nothing has been sent yet.

    ``device`` is theirs, or None for a subclass that PyTorch's dispatcher has to unwrap.
    """

    def __init__(self, name: str, device: Any) -> None:
        what = "of this subclass" if device is None else f"on {device}"
        super().__init__(f"{name}: the group's ucomm backend takes no tensors {what}")
        self.device = device


def as_numpy(tensor: torch.Tensor) -> Any:
    """Return a NumPy view of a CPU tensor, which ucomm parses fastest; else the tensor itself.

    ``tensor.numpy()`` won't do: it forbids resizing the tensor's storage for ever, which FSDP does.
    """
    if tensor.is_cpu and tensor.dtype in COMMON_TYPES and not tensor.is_neg():
        return borrow_capsule(to_dlpack(tensor), tensor)[0]
    return tensor


class CallArgs:
    """The parsed options of one call, and its contiguous copies of strided outputs.

    A group's methods take an options object, or some of a root, an operator and a timeout.
    """

    __slots__ = (
        "blocking",
        "copies",
        "device",
        "devices",
        "has_host_tensor",
        "kind",
        "name",
        "named_device",
        "root",
        "seconds",
        "streams",
    )

    def __init__(
        self, name: str, backend: Any, given: Sequence[Any], named: dict[str, Any]
    ) -> None:
        self.name = name
        self.seconds: float | None = backend.seconds
        self.streams: GroupStreams = backend.streams
        self.devices: Sequence[str] = backend.devices
        self.named_device: Any = None  # in a barrier's options
        self.device: Any = None  # of the CUDA tensors, if there are any
        self.has_host_tensor = False
        self.blocking = False
        self.root = 0
        self.kind: Any = _SUM
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        if named:
            if unknown := named.keys() - _KEYWORDS:
                raise TypeError(f"{name} takes no argument {min(unknown)!r}")
            given = [*given, *named.values()]
        for option in given:
            if hasattr(option, "timeout"):
                self.blocking = not getattr(option, "asyncOp", True)
                self.root = getattr(option, "rootRank", 0)
                self.kind = getattr(option, "reduceOp", _SUM)
                self.named_device = getattr(option, "device", None)
                option = option.timeout
            if isinstance(option, timedelta):
                if option.days >= 0 and option:  # PyTorch's "unset" is negative
                    self.seconds = option.total_seconds()
            elif isinstance(option, int):
                self.root = option
            elif isinstance(option, dist.ReduceOp):
                self.kind = option
            elif option is not None:
                raise TypeError(f"{name}: {option!r} is no options object, root, op or timeout")

    def operator(self, tensors: Sequence[torch.Tensor]) -> str:
        """Return ucomm's name for the call's ReduceOp on these tensors."""
        kind = _SUM if self.kind == _SUM else getattr(self.kind, "op", self.kind)  # which is slow
        name = "sum" if kind is _SUM else REDUCTIONS.get(kind)
        if name is None:
            raise ValueError(f"{self.name}: the ucomm backend has no ReduceOp.{kind.name}")
        dtypes = {tensor.dtype for tensor in tensors}
        if not dtypes <= _PLAIN_TYPES:
            raise TypeError(f"{self.name} cannot reduce {(dtypes - _PLAIN_TYPES).pop()}")
        return "lor" if name == "sum" and dtypes == {torch.bool} else name

    def only(self, tensors: Any) -> Any:
        """Unwrap a list of one item. PyTorch's API once had an item for each GPU of a process."""
        if isinstance(tensors, torch.Tensor):
            return tensors
        if len(tensors) != 1:
            raise ValueError(f"{self.name} takes one tensor for each process, not {len(tensors)}")
        return tensors[0]

    def per_rank(self, tensors: Sequence[Any], size: int) -> Sequence[torch.Tensor]:
        """Return a list with a tensor for each rank, unwrapping a list of that list."""
        if tensors and not isinstance(tensors[0], torch.Tensor):
            tensors = self.only(tensors)
        if len(tensors) != size:
            raise ValueError(
                f"{self.name} needs a tensor for each of the {size} ranks, but got {len(tensors)}"
            )
        return tensors

    def input(self, tensor: torch.Tensor, is_copied: bool = False) -> torch.Tensor:
        """Return a flat view of a tensor, since PyTorch matches tensors by size, not by shape.

        ``is_copied`` says that the caller will have PyTorch read it.
        """
        if tensor.layout is not torch.strided:
            raise TypeError(f"{self.name} takes no sparse tensors; only all_reduce does")
        self.admit(tensor, is_copied)
        if type(tensor) is not torch.Tensor:
            tensor = plain_view(tensor)
        tensor = tensor.data  # as on Gloo, autograd is not told of a write
        if tensor.dim() != 1:
            tensor = tensor.reshape(-1)
        return tensor if tensor.dtype in _PLAIN_TYPES else tensor.contiguous().view(torch.uint8)

    def admit(self, tensor: torch.Tensor, is_copied: bool) -> None:
        """Note where a tensor is. Raise `NeedsDispatch` if it is not the backend's to move."""
        if type(tensor) is not torch.Tensor and tensor._python_dispatch:
            if hasattr(tensor, "to_local"):  # whose own refusal names no cause
                raise TypeError(
                    f"{self.name} takes plain tensors, not a {type(tensor).__name__}; "
                    "pass the one inside it, such as to_local()"
                )
            raise NeedsDispatch(self.name, None)
        if tensor.is_cpu and "cpu" in self.devices:
            self.has_host_tensor = True
        elif tensor.is_cuda and "cuda" in self.devices:
            self._record_device(tensor, is_copied or not tensor.is_contiguous())
        else:
            raise NeedsDispatch(self.name, tensor.device)

    def _record_device(self, tensor: torch.Tensor, is_copied: bool) -> None:
        """Record a CUDA tensor's device, and wait for earlier calls that write to the tensor."""
        if self.device is None:
            self.device = self.streams.device = tensor.device
        elif tensor.device != self.device:
            raise ValueError(f"{self.name}: the tensors are on {self.device} and {tensor.device}")
        if self.streams.pending:
            self.streams.await_writers(tensor, is_copied)

    def stream(self) -> Any:
        """Return the current stream of the CUDA tensors' device; None if there are none."""
        if self.device is None:
            return None
        if self.has_host_tensor:
            raise ValueError(f"{self.name}: the tensors are on {self.device} and cpu")
        return torch.cuda.current_stream(self.device)

    def output(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a flat view to be written. If that takes a copy, `write_back` must follow."""
        if tensor.layout is torch.strided and not tensor.is_contiguous():
            if tensor.dim() == 1 and tensor.dtype in _PLAIN_TYPES:
                return self.input(tensor)
            self.admit(tensor, is_copied=True)
            self.copies.append((tensor.detach(), tensor.detach().contiguous()))
            tensor = self.copies[-1][1]
        return self.input(tensor)

    def write_back(self, results: object = None) -> None:
        """Copy the results into the strided tensors that they are for."""
        with torch.inference_mode():  # the thread may differ from the caller's
            for tensor, copy in self.copies:
                tensor.copy_(copy)

    def require_multiple(self, whole: torch.Tensor, block: torch.Tensor, size: int) -> None:
        """Raise unless ``whole`` holds exactly ``size`` tensors like ``block``."""
        if whole.dtype != block.dtype:
            raise TypeError(f"{self.name}: the tensors are of {whole.dtype} and {block.dtype}")
        if whole.numel() != size * block.numel():
            raise ValueError(
                f"{self.name}: one tensor has {block.numel()} elements, so with {size} ranks the "
                f"other needs {size * block.numel()}, not {whole.numel()}"
            )

    def counts(self, tensor: torch.Tensor, flat: torch.Tensor, rows: Any, size: int) -> list[int]:
        """Convert each rank's number of rows to elements of ``flat``. No rows mean equal shares."""
        length = tensor.shape[0] if tensor.dim() else 1
        if not len(rows):
            if length % size:
                raise ValueError(f"{self.name}: {length} rows cannot be split among {size} ranks")
            rows = [length // size] * size
        if len(rows) != size or sum(rows) != length or min(rows) < 0:
            raise ValueError(
                f"{self.name}: the split sizes are {list(rows)}, but must be {size} counts that "
                f"add up to the tensor's {length} rows"
            )
        return [int(count) * (flat.numel() // max(length, 1)) for count in rows]
