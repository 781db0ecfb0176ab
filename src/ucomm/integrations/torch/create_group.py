"""Creates a process group, and the communicator behind it."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ucomm._util.format import skip_package_frames
from ucomm.bootstrap.wireup.torch_rounds import innermost
from ucomm.comm.join import world
from ucomm.errors import Error
from ucomm.integrations.torch import operators, patches
from ucomm.integrations.torch.backend import Backend
from ucomm.integrations.torch.bootstrap import form_job
from ucomm.integrations.torch.group import ProcessGroupUcomm, derive
from ucomm.integrations.torch.job_store import JobStore
from ucomm.integrations.torch.work import backend_error

skip_package_frames(dist.__file__)


def create_group(description: Any, options: object) -> ProcessGroupUcomm:
    """Create the group that PyTorch describes.

    Only its members call this, so it cannot use a collective of a wider group.
    """
    store, rank, size = description.store, description.group_rank, description.group_size
    members = list(description.global_ranks_in_group)  # empty for the default group
    seconds = description.timeout.total_seconds() or None
    default = dist.group.WORLD
    request, device_id, begun = _request()
    if not (device_id or torch.cuda.device_count()):
        dist.Backend.backend_capability["ucomm"] = ["cpu"]  # or ShardedTensor would use a GPU
    backends = c10d.BackendConfig(request).get_device_backend_map()
    devices = [device for device, name in backends.items() if name == "ucomm"]
    if unknown := set(devices) - {"cpu", "cuda"}:
        raise ValueError(f"the ucomm backend serves cpu and cuda, not {min(unknown)}")
    rest = {device: name for device, name in backends.items() if name != "ucomm"}
    others = None
    if rest and rest.keys() <= {device.type for device in begun._device_types}:
        others = _complete_others(begun, description.group_id, device_id)
    elif rest:
        others = _create_others(description, options, rest, device_id)
    try:
        if members and isinstance(default, ProcessGroupUcomm):
            comm = derive(default.comm, members, description.group_id, seconds)
        elif not isinstance(innermost(store), JobStore):
            comm = form_job(store, rank, size, seconds)
            comm._team.job.is_world = not members
        else:
            comm = derive(world(), members or list(range(size)), description.group_id, seconds)
    except Error as error:
        raise backend_error(error) from error
    operators.install()
    patches.patch_for_group(others)
    return ProcessGroupUcomm(store, Backend(comm, devices, seconds), others, device_id)


def _request() -> tuple[str, Any, Any]:
    """Return the program's ``backend`` and ``device_id``, and the group that PyTorch has begun.

    PyTorch tells a plugin none of them, so they are read from the function that calls it.
    """
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    if frame is None:
        return "ucomm", None, None
    given = frame.f_locals
    return given["backend"], given["device_id"], given.get("pg")


def _complete_others(group: Any, name: str, device_id: Any) -> Any:
    """Name and connect the group of the backends that the program has listed before ucomm."""
    group._set_group_name(name)
    if device_id and torch.device(device_id.type) in group._device_types:
        backend = group._get_backend(device_id)
        if backend.supports_splitting:
            backend.eager_connect_single_device(device_id)
    return group


def _create_others(
    description: Any, options: object, backends: dict[str, str], device_id: Any
) -> Any:
    """Have PyTorch make a group of the other devices' backends, and then forget it.

    It stops making backends once a plugin has returned a whole group.
    """
    group, _ = c10d._new_process_group_helper(
        description.group_size,
        description.group_rank,
        description.global_ranks_in_group,
        ",".join(f"{device}:{name}" for device, name in backends.items()),
        description.store,
        description.group_id,
        backend_options=options,
        timeout=description.timeout,
        device_id=device_id if device_id and device_id.type in backends else None,
    )
    known = c10d._world
    for tag in "", known.pg_to_tag.pop(group):
        known.tags_to_pg[tag].remove(group)
    for table in known.pg_map, known.pg_names, known.pg_backend_config, known.pg_group_ranks:
        table.pop(group, None)
    c10d._unregister_process_group(description.group_id)
    return group
