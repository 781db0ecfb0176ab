"""The ``torch.distributed`` process group, which finds the backend for each call."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ucomm.comm.communicator import Comm, comm_of
from ucomm.errors import Error
from ucomm.integrations.torch import operators
from ucomm.integrations.torch.backend import Backend
from ucomm.integrations.torch.call import NeedsDispatch
from ucomm.integrations.torch.dynamo import never_compiled
from ucomm.integrations.torch.work import backend_error
from ucomm.runtime import team_calls

_count_modes = torch._C._len_torch_dispatch_stack
_is_profiling = torch.autograd._profiler_enabled
_MOMENT = timedelta(milliseconds=1)


def derive(parent: Comm, members: list[int], name: str, seconds: float | None) -> Comm:
    """Create a communicator of ``members``. The first picks its context id and sends it round."""
    key = f"ucomm/torch/{name}"  # PyTorch's own tags are integers
    return comm_of(team_calls.create_group(parent._team, members, key, seconds))


def _device_in(arguments: Any) -> Any:
    """Return the device of a call's first tensor, or the one that a barrier's options name."""
    if isinstance(arguments, list | tuple):
        return next((device for each in arguments if (device := _device_in(each))), None)
    return getattr(arguments, "device", None)


def _routed(name: str, older_name: str = "") -> Callable[..., Any]:
    """Make the group's method for one of the backend's. ``older_name`` is PyTorch 2.11's."""
    run = getattr(Backend, name)

    @functools.wraps(run, assigned=("__name__", "__doc__"))
    def method(self: "ProcessGroupUcomm", *given: Any, **named: Any) -> Any:
        if self._others is not None:
            device = _device_in([*given, *named.values()])
            if device is not None and device.type not in ("meta", *self.backend.devices):
                return getattr(self._others, older_name or name)(*given, **named)
        if not (self.hooks or _count_modes() or _is_profiling()):
            try:
                return run(self.backend, *given, **named)
            except NeedsDispatch as refusal:
                if refusal.device is not None and refusal.device.type != "meta":
                    raise self._no_backend(refusal.device) from None
        return operators.call(self, name, given, named)

    return method


@never_compiled
class ProcessGroupUcomm(dist.ProcessGroup):
    """A ``ProcessGroup`` with ucomm's `backend`. PyTorch's C++ code calls these methods too.

    The base class sends every call through the dispatcher. This one does so only if that makes a
    difference, since it costs many times a small collective. ``others`` is a plain group with the
    backends of further devices, or None. ``comm`` and ``streams`` are the backend's. ``hooks`` has
    a key for each hook that PyTorch's kernels are to call.
    """

    def __init__(self, store: Any, backend: Backend, others: Any, device_id: Any) -> None:
        super().__init__(backend.rank(), backend.size())
        self.backend, self.comm, self.streams = backend, backend.comm, backend.streams
        self._store = store
        self._others = others
        self._name = self._description = ""
        self.hooks: set[object] = set()
        self._adapter: Any = None
        self.bound_device_id = device_id
        if device_id is not None and device_id.type in backend.devices:
            self.streams.given_device = device_id
        for device in others._device_types if others else ():  # for PyTorch's own kernels
            other = others._get_backend(device)
            kind = dist.Backend.backend_type_map.get(other.name(), self.BackendType.CUSTOM)
            self._register_backend(device, kind, other)
            for group in self, others:
                group._set_default_backend(kind)

    all_gather_single = _allgather_base = _routed("all_gather_single", "_allgather_base")
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _routed(
        "all_gather_single_coalesced", "allgather_into_tensor_coalesced"
    )
    all_to_all_single = alltoall_base = _routed("all_to_all_single", "alltoall_base")
    allgather = _routed("allgather")
    allgather_coalesced = _routed("allgather_coalesced")
    allreduce = _routed("allreduce")
    allreduce_coalesced = _routed("allreduce_coalesced")
    alltoall = _routed("alltoall")
    barrier = _routed("barrier")
    broadcast = _routed("broadcast")
    gather = _routed("gather")
    gather_single = gather_into_tensor = _routed("gather_single")
    recv = _routed("recv")
    recv_anysource = _routed("recv_anysource")
    reduce = _routed("reduce")
    reduce_scatter = _routed("reduce_scatter")
    reduce_scatter_single = _reduce_scatter_base = _routed(
        "reduce_scatter_single", "_reduce_scatter_base"
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _routed(
        "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"
    )
    scatter = _routed("scatter")
    send = _routed("send")

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Run a barrier on the CPU's backend, which names the ranks that miss the timeout."""
        serves_cpu = "cpu" in self.backend.devices
        owner = self.backend if serves_cpu else self._others_on(torch.device("cpu"))
        # Here, as on Gloo, zero is a limit and not the absence of one.
        limit = self.backend.options._timeout if timeout is None else max(timeout, _MOMENT)
        owner.monitored_barrier(limit, wait_all_ranks)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[Any] | None = None,
    ) -> Any:
        """Return a group of ``ranks``, as numbered in this one; None if this rank is not in it."""
        members = sorted(ranks) if torch.__version__ < (2, 14) else list(ranks)  # as Gloo has them
        if not members or len(set(members) & set(range(self.size()))) != len(members):
            raise ValueError(f"split_group needs distinct ranks below {self.size()}, not {members}")
        name = group_name or f"{self._name}:split:{members}"
        description = group_desc or f"{self._description}:split"
        wanted = {device.type for device in device_types or self._device_types}
        devices = [device for device in self.backend.devices if device in wanted]
        others = None
        if self._others and wanted.difference(devices):
            options = opts if isinstance(opts, torch._C._distributed_c10d.Backend.Options) else None
            others = self._others.split_group(members, timeout, options, name, description)
        if self.rank() not in members:
            return None
        if not devices:
            return others
        seconds = self.backend.seconds if timeout is None else timeout.total_seconds() or None
        try:
            backend = Backend(derive(self.comm, members, "split", seconds), devices, seconds)
        except Error as error:
            raise backend_error(error) from error
        store = dist.PrefixStore(f"{name}/", self._store)
        group = ProcessGroupUcomm(store, backend, others, self.bound_device_id)
        group._name, group._description = name, description
        return group

    # Hooks, from PyTorch 2.14

    def expect_hook(self, key: object) -> None:
        """Send calls through PyTorch's own kernels, since only those can call a hook."""
        if self._adapter is None:
            self._adapter = operators.adapt(self.backend)
            for device in self.backend.devices:
                kind = self.BackendType.UNDEFINED  # which no other backend of the group has
                self._register_backend(torch.device(device), kind, self._adapter)
        self.hooks.add(key)

    def _on_each_group(self, method: str, *arguments: Any) -> None:
        for group in [self, self._others] if self._others else [self]:
            getattr(dist.ProcessGroup, method)(group, *arguments)

    def register_pre_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        """Have ``hook`` called before each call is started."""
        self._on_each_group("register_pre_hook", hook_id, hook)
        self.expect_hook(("pre", hook_id))

    def register_post_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        """Have ``hook`` called after each call is started."""
        self._on_each_group("register_post_hook", hook_id, hook)
        self.expect_hook(("post", hook_id))

    def unregister_pre_hook(self, hook_id: int) -> None:
        """Undo `register_pre_hook`."""
        self._on_each_group("unregister_pre_hook", hook_id)
        self.hooks.discard(("pre", hook_id))

    def unregister_post_hook(self, hook_id: int) -> None:
        """Undo `register_post_hook`."""
        self._on_each_group("unregister_post_hook", hook_id)
        self.hooks.discard(("post", hook_id))

    # What the base class would ask of its C++ backends

    @property
    def _device_types(self) -> list[Any]:
        further = self._others._device_types if self._others else []
        return [*map(torch.device, self.backend.devices), *further]

    def _no_backend(self, device: Any) -> RuntimeError:
        served = " and ".join(self.backend.devices)
        return RuntimeError(f"this group's ucomm backend serves {served}, not {device.type}")

    def _others_on(self, device: Any) -> Any:
        if self._others is None:
            raise self._no_backend(device)
        return self._others

    def _get_backend(self, device: Any) -> Any:
        """Return the backend for a device's tensors."""
        device = torch.device(device) if isinstance(device, str) else device
        if device.type in self.backend.devices:
            return self.backend if device.index is None else _BoundBackend(self.backend)
        other = self._others_on(device)._get_backend(device)
        return other if device.index is None or self in c10d._world.pg_map else _BoundBackend(other)

    get_backend = _get_backend

    def _start_coalescing(self, device: Any) -> None:
        if device.type in self.backend.devices:
            raise RuntimeError("the ucomm backend coalesces only where no device is named")
        self._others_on(device)._start_coalescing(device)

    def _end_coalescing(self, device: Any) -> Any:
        return self._others_on(device)._end_coalescing(device)

    def _get_sequence_number_for_group(self) -> int:
        return self.backend.calls

    def _set_sequence_number_for_group(self) -> None:
        """Do nothing: every rank counts from zero."""

    def getBackendName(self) -> str:
        """Return the backend's name, for ``name()``."""
        return self.backend.name()

    def getGroupName(self) -> str:
        """The name under which PyTorch has registered the group."""
        return self._name

    def setGroupName(self, name: str) -> None:
        """Store the name under which PyTorch registers the group."""
        self._name = name

    def getGroupDesc(self) -> str:
        """Return the description, for ``group_desc``."""
        return self._description

    def setGroupDesc(self, description: str) -> None:
        """Store the ``group_desc`` that ``new_group`` was given."""
        self._description = description
        if self._others:
            self._others._set_group_desc(description)

    def get_group_store(self) -> Any:
        """The store that the group was formed with."""
        return self._store

    def _owners(self) -> list[Any]:
        return [self.backend, self._others] if self._others else [self.backend]

    def set_timeout(self, timeout: timedelta) -> None:
        """Limit the waits of later calls; zero is no limit."""
        for owner in self._owners():
            owner.set_timeout(timeout)

    def shutdown(self) -> None:
        """Free the backends. Pending work still completes."""
        for owner in self._owners():
            owner.shutdown()

    def abort(self) -> None:
        """Free the backends without waiting for other ranks."""
        for owner in self._owners():
            owner.abort()


class _BoundBackend:
    """A backend as PyTorch finds it by a ``device_id``, where it must not say that it can split.

    ``new_group`` would hand ucomm's to NCCL as a parent. And PyTorch would connect a new group's
    NCCL for a second time, with a split in which the ranks outside the group take no part.
    """

    supports_splitting = False

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)
