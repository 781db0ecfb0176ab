"""Creates a process group, and the communicator behind it."""

import sys
from typing import Any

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
    backends, device_id = _request()
    devices = [device for device, name in backends.items() if name == "ucomm"]
    if unknown := set(devices) - {"cpu", "cuda"}:
        raise ValueError(f"the ucomm backend serves cpu and cuda, not {min(unknown)}")
    rest = {device: name for device, name in backends.items() if name != "ucomm"}
    others = _create_others(description, options, rest, device_id) if rest else None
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


def _request() -> tuple[dict[str, str], Any]:
    """Return the backend that the program has asked for on each device, and its ``device_id``.

    PyTorch tells a plugin neither, so they are read from the function that calls it.
    """
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    if frame is None:
        return {"cpu": "ucomm", "cuda": "ucomm"}, None
    given = frame.f_locals
    return c10d.BackendConfig(given["backend"]).get_device_backend_map(), given["device_id"]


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
