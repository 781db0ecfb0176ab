"""Wraps the few functions of PyTorch that no process group in Python can satisfy.

Each wrapper passes calls on other groups to the original.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def _is_ours(group: Any) -> bool:
    return type(group).__module__ == "ucomm.integrations.torch.group"


def _wrap(name: str, replacement: Callable[..., Any], *owners: Any) -> None:
    """Replace a function by one that gets the original as its first argument."""
    original = getattr(owners[0], name)

    @functools.wraps(original)
    def wrapper(*given: Any, **named: Any) -> Any:
        return replacement(original, *given, **named)

    for owner in owners:
        setattr(owner, name, wrapper)


def patch_checks_for_gloo() -> None:
    """Before 2.14, these two serve no backend but PyTorch's own. Programs import them by name."""

    def set_timeout(original: Any, timeout: timedelta, group: Any = None) -> None:
        chosen = group or dist.group.WORLD
        if _is_ours(chosen):
            chosen.set_timeout(timeout)
        else:
            original(timeout, group)

    def monitored_barrier(
        original: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> Any:
        chosen = group or dist.group.WORLD
        if not _is_ours(chosen):
            return original(group, timeout, wait_all_ranks)
        if isinstance(timeout, float):
            timeout = timedelta(seconds=timeout)
        if timeout is not None:
            c10d._check_valid_timeout(timeout)
        return chosen.monitored_barrier(timeout, wait_all_ranks)

    if torch.__version__ < (2, 14):
        _wrap("monitored_barrier", monitored_barrier, c10d, dist)
        _wrap("_set_pg_timeout", set_timeout, c10d)


def patch_for_group(others: Any) -> None:
    """Apply the patches that a new group needs. ``others`` holds its other backends, if any."""
    _patch_builtin_hooks()
    if hasattr(c10d, "_maybe_attach_flight_recorder"):
        _patch_flight_recorder()
    if hasattr(c10d, "NanCheckHook"):
        _patch_nan_check()
    if torch.__version__ < (2, 13):
        _patch_dynamo()
    if others and any(
        others._get_backend(each).supports_coalescing for each in others._device_types
    ):
        _patch_batches()


@functools.cache
def _patch_builtin_hooks() -> None:
    """DDP's FP16 hook in C++ asserts that a future holds a C++ list, which Python cannot set."""

    def register(original: Any, model: Any, comm_hook_type: Any) -> None:
        group = model.process_group
        if comm_hook_type != dist.BuiltinCommHookType.FP16_COMPRESS or not _is_ours(group):
            original(model, comm_hook_type)
            return
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.logger._set_comm_hook_name(str(comm_hook_type))
        dist._register_comm_hook(model.reducer, group, fp16_compress_hook)

    _wrap("_register_builtin_comm_hook", register, torch.nn.parallel.DistributedDataParallel)


@functools.cache
def _patch_flight_recorder() -> None:
    """From 2.15, PyTorch hooks its flight recorder to a group's C++ backend, and ours has none."""

    def attach(original: Any, group: Any, *given: Any) -> None:
        if not _is_ours(group):
            original(group, *given)

    _wrap("_maybe_attach_flight_recorder", attach, c10d)


@functools.cache
def _patch_nan_check() -> None:
    """From 2.14, this hook registers itself in C++, where a group in Python does not notice."""

    def attach(original: Any, pg: Any) -> Any:
        if _is_ours(pg):
            pg.expect_hook("NaN check")
            if pg._others:
                original(pg._others)
        return original(pg)

    _wrap("attach", attach, c10d.NanCheckHook)


@functools.cache
def _patch_dynamo() -> None:
    """In 2.11, Dynamo takes no subclass of ProcessGroup for a group."""
    from torch._dynamo.variables import distributed

    def is_process_group(original: Any, value: object) -> bool:
        return _is_ours(value) or bool(original(value))

    if variable := getattr(distributed, "ProcessGroupVariable", None):
        _wrap("is_process_group", is_process_group, variable)


@functools.cache
def _patch_batches() -> None:
    """PyTorch coalesces no batch on a subclass of ProcessGroup, and NCCL may then deadlock."""

    def batch_isend_irecv(original: Any, p2p_op_list: Any) -> Any:
        c10d._check_p2p_op_list(p2p_op_list)
        group, device = p2p_op_list[0].group or dist.group.WORLD, p2p_op_list[0].tensor.device
        if not (_is_ours(group) and group._get_backend(device).supports_coalescing):
            return original(p2p_op_list)
        with c10d._coalescing_manager(group, device, async_ops=True) as batch:
            for each in p2p_op_list:
                each.op(each.tensor, each.peer, group, each.tag)
        return batch.works

    _wrap("batch_isend_irecv", batch_isend_irecv, c10d, dist)
