"""Creates a process group, and the communicator behind it."""

from typing import Any

import torch.distributed as dist

from ucomm._util.format import skip_package_frames
from ucomm.bootstrap.wireup.torch_rounds import innermost
from ucomm.comm.communicator import Comm, comm_of
from ucomm.comm.join import world
from ucomm.errors import Error
from ucomm.integrations.torch.bootstrap import form_job
from ucomm.integrations.torch.group import ProcessGroupUcomm
from ucomm.integrations.torch.job_store import JobStore
from ucomm.integrations.torch.work import backend_error
from ucomm.runtime import team_calls

skip_package_frames(dist.__file__)


def create_group(description: Any) -> ProcessGroupUcomm:
    """Create the group that PyTorch describes.

    Only its members call this, so it cannot use a collective of a wider group.
    """
    store, rank, size = description.store, description.group_rank, description.group_size
    members = list(description.global_ranks_in_group)  # empty for the default group
    seconds = description.timeout.total_seconds() or None
    default = dist.group.WORLD
    try:
        if members and isinstance(default, ProcessGroupUcomm):
            comm = _derive(default.comm, members, description.group_id, seconds)
        elif not isinstance(innermost(store), JobStore):
            comm = form_job(store, rank, size, seconds)
            comm._team.job.is_world = not members
        else:
            comm = _derive(world(), members or list(range(size)), description.group_id, seconds)
    except Error as error:
        raise backend_error(error) from error
    group = ProcessGroupUcomm(store, comm, seconds)
    if members and isinstance(default, ProcessGroupUcomm):
        group.streams.given_device = default.streams.given_device
    return group


def _derive(parent: Comm, members: list[int], name: str, seconds: float | None) -> Comm:
    """Create a communicator of ``members``. The first picks its context id and sends it round."""
    key = f"ucomm/torch/{name}"  # PyTorch's own tags are integers
    return comm_of(team_calls.create_group(parent._team, members, key, seconds))
