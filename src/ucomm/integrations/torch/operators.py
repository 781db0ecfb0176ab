"""Connects the backend to PyTorch's dispatcher, through the operators ``torch.ops.c10d``.

Profilers, dispatch modes, tensor subclasses and the meta device all act on those operators, and
some of PyTorch's C++ code calls nothing else. `call` sends a group's call through its operator.
`install` gives the operators kernels that bring it back, since PyTorch's own need a C++ backend.
Only those call a group's hooks, so for a group that has any, `adapt` makes such a backend.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from ucomm.integrations.torch.backend import Backend
from ucomm.integrations.torch.call import REDUCTIONS, Call
from ucomm.integrations.torch.dynamo import never_compiled

OPERATORS = {
    "all_gather_single": "_allgather_base_",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced_",
    "all_to_all_single": "alltoall_base_",
    "allgather": "allgather_",
    "allgather_coalesced": "allgather_coalesced_",
    "allreduce": "allreduce_",
    "allreduce_coalesced": "allreduce_coalesced_",
    "alltoall": "alltoall_",
    "barrier": "barrier",
    "broadcast": "broadcast_",
    "gather": "gather_",
    "gather_single": "gather_into_tensor_",
    "monitored_barrier": "monitored_barrier_",
    "recv": "recv_",
    "recv_anysource": "recv_any_source_",
    "reduce": "reduce_",
    "reduce_scatter": "reduce_scatter_",
    "reduce_scatter_single": "_reduce_scatter_base_",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced_",
    "scatter": "scatter_",
    "send": "send",
}
"""The operator of each of the backend's methods."""

# An operator's other arguments are those of the method, in the same order. A barrier's `tensor`
# only selects the device.
_OPTIONS = frozenset(
    """process_group tensor reduce_op root_rank root_tensor sparse_indices device_ids async_op
    timeout wait_all_ranks config""".split()  # noqa: SIM905
)
_TITLES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}

_thread = threading.local()  # its `works` are those that kernels have made during `call`


def call(group: Any, method: str, given: Sequence[Any], named: dict[str, Any]) -> Any:
    """Make the call of a group's method through its operator, and return the work."""
    operator = getattr(torch.ops.c10d, OPERATORS[method]).default
    bound = inspect.signature(getattr(group.backend, method)).bind(*given, **named)
    bound.apply_defaults()
    parameters = operator._schema.arguments
    data = [parameter for parameter in parameters if parameter.name not in _OPTIONS]
    parsed = Call(method, group.backend, bound.args[len(data) :], bound.kwargs)
    values = {
        "process_group": group.boxed(),
        "reduce_op": _boxed_reductions()[parsed.operator([])],
        "root_rank": parsed.root,
        "root_tensor": 0,
        "sparse_indices": None,
        "device_ids": [],
        "async_op": not parsed.blocking,
        "timeout": -1 if parsed.seconds is None else max(1, round(1000 * parsed.seconds)),
        "wait_all_ranks": False,
        "config": None,  # NCCL's, from PyTorch 2.16
    }
    if not data:
        device = getattr(parsed.options, "device", None) or group.backend.devices[0]
        values["tensor"] = torch.empty(1, dtype=torch.uint8, device=device)
    for parameter, value in zip(data, bound.args, strict=False):
        values[parameter.name] = _nested(value, str(parameter.type).count("List"))
    outer, _thread.works = getattr(_thread, "works", None), []
    try:
        result = operator(*[values[parameter.name] for parameter in parameters])
        if _thread.works:
            return _thread.works[-1]
        return dist.Work.unbox(result[1] if isinstance(result, tuple) else result)
    finally:
        _thread.works = outer


class _Intercept(TorchDispatchMode):
    """Keeps an operator's arguments, and stops it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import Dynamo

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any, kwargs: Any = None) -> None:
        self.arguments = args
        raise InterruptedError


@functools.cache
def _boxed_reductions() -> dict[str, Any]:
    """Return each ReduceOp as the operators take it. Only C++ can make those, so let it."""
    group, tensor, boxed = dist.ProcessGroup(0, 1), torch.empty(0, device="cpu"), {}
    for kind, name in REDUCTIONS.items():
        with suppress(InterruptedError), _Intercept() as intercept:
            group.allreduce([tensor], dist.ReduceOp(kind))
        boxed[name] = intercept.arguments[2]
    return boxed


def _nested(value: Any, depth: int) -> Any:
    """Put the tensors of a method's short form into as many lists as the operator takes."""
    inner = value
    while isinstance(inner, list | tuple):
        if not inner:
            return value
        inner, depth = inner[0], depth - 1
    for _ in range(depth):
        value = [value]
    return value


@functools.cache
def install() -> Any:
    """Put kernels in front of PyTorch's. They last as long as the library that this returns."""
    _boxed_reductions()  # now, when no profiler is likely to count it
    library = torch.library.Library("c10d", "IMPL")
    for method, name in OPERATORS.items():
        if hasattr(torch.ops.c10d, name):  # in this release
            kernel = _kernel(getattr(torch.ops.c10d, name).default, method)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _kernel(operator: Any, method: str) -> Callable[..., Any]:
    """Make a kernel that serves ucomm's groups, and passes the others' calls on.

    It does not replace the device's own kernel, because Python could call that only with the GIL
    held, which deadlocks Gloo. BackendSelect is the last key before the device's.
    """
    names = [parameter.name for parameter in operator._schema.arguments]
    place, results = names.index("process_group"), len(operator._schema.returns)
    own_key = torch._C.DispatchKey.BackendSelect

    @never_compiled
    def kernel(keys: Any, *arguments: Any) -> Any:
        group, keys = dist.ProcessGroup.unbox(arguments[place]), keys.remove(own_key)
        backend = getattr(group, "backend", None)
        is_ours = isinstance(backend, Backend) and _device_of(keys) in group.backend.devices
        if not is_ours or group.hooks:
            return operator.redispatch(keys, *arguments)
        values = dict(zip(names, arguments, strict=False))
        work = _run(group.backend, method, *_method_arguments(method, values))
        if not results:
            return None
        return _boxed(work) if results == 1 else (arguments[0], _boxed(work))

    return kernel


def _device_of(keys: Any) -> str:
    return str(keys.highestPriorityTypeId().name).removeprefix("Sparse").lower()


def adapt(backend: Backend) -> Any:
    """Return a ``c10d::Backend`` that passes its calls on. That takes PyTorch 2.14."""

    def forward(method: str) -> Callable[..., Any]:
        return lambda _, *arguments: _run(backend, method, *arguments)

    methods = {method: forward(method) for method in OPERATORS}
    methods |= {"allreduce_sparse": methods["allreduce"], "getBackendName": lambda _: "ucomm"}
    adapter = never_compiled(type("Adapter", (torch._C._distributed_c10d.Backend,), methods))
    return adapter(backend.rank(), backend.size())


def _method_arguments(method: str, values: dict[str, Any]) -> list[Any]:
    """Convert an operator's arguments, of which defaults may be left out, to the method's."""
    data = [value for name, value in values.items() if name not in _OPTIONS]
    if method in ("send", "recv", "recv_anysource"):
        return data
    options = SimpleNamespace(
        asyncOp=values.get("async_op", True),
        rootRank=values.get("root_rank", 0),
        timeout=timedelta(milliseconds=values.get("timeout", -1)),
    )
    if "reduce_op" in values:
        options.reduceOp = dist.ReduceOp.RedOpType(values["reduce_op"].op())
    return [*data, options]


def _run(backend: Backend, method: str, *arguments: Any) -> Any:
    """Call the backend under its name in a profile, and leave the work for `call`."""
    with torch.profiler.record_function(f"ucomm:{_TITLES.get(method, method)}"):
        work = getattr(backend, method)(*arguments)
    if (works := getattr(_thread, "works", None)) is not None:
        works.append(work)
    return work


def _boxed(work: Any) -> Any:
    """Box a work. C++ keeps only its own half alive, so other callers than `call` get a wrapper."""
    if getattr(_thread, "works", None) is not None:
        return work.boxed()
    return torch._C._distributed_c10d._create_work_from_future(work.get_future()).boxed()
