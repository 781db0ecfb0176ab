"""What ``torch.distributed`` does with a backend that is a process group written in Python."""

import importlib.metadata
import itertools
import sys
import types
from datetime import timedelta

from torch.distributed.classes import Backend, Options, PrefixStore, ReduceOp
from torch.distributed.classes import DistBackendError as DistBackendError
from torch.distributed.classes import DistStoreError as DistStoreError
from torch.distributed.classes import ProcessGroup as ProcessGroup
from torch.distributed.classes import Store as Store
from torch.distributed.classes import Work as Work
from torch.distributed.rendezvous import _rendezvous_handlers
from torch.distributed.rendezvous import register_rendezvous_handler as register_rendezvous_handler

group = types.SimpleNamespace(WORLD=None)
_world = group
_names = itertools.count()
AllreduceOptions = Options
distributed_c10d = sys.modules[__name__]
_TIMEOUT = timedelta(minutes=30)


class BackendConfig:
    def __init__(self, backend):
        self._backend = backend

    def get_device_backend_map(self):
        return dict.fromkeys(["cpu", "cuda"], self._backend)


def is_available():
    return True


def _new_process_group_helper(backend, members, rank, size, timeout, device_id):
    name = str(next(_names))
    if rank is None:
        return None
    description = types.SimpleNamespace(
        store=PrefixStore(name, _world.store),
        group_rank=rank,
        group_size=size,
        timeout=timeout or _TIMEOUT,
        group_id=name,
        global_ranks_in_group=members,
    )
    made = Backend._creators[backend](description, None)
    # PyTorch binds the device to a group of its own, which it drops for one written in Python.
    if device_id and made._get_backend(device_id).supports_splitting:
        raise NotImplementedError("a stand-in cannot split")
    return made


def init_process_group(backend, init_method="env://", timeout=None, device_id=None):
    if _world.WORLD is not None:
        raise ValueError("trying to initialize the default process group twice!")
    meet = _rendezvous_handlers[init_method.partition(":")[0]]
    _world.backend, (_world.store, rank, size) = backend, next(meet(init_method))
    _world.WORLD = _new_process_group_helper(backend, [], rank, size, timeout, device_id)


def new_group(ranks=None, timeout=None, device_id=None):
    device_id = device_id or _world.WORLD.bound_device_id
    members = sorted(ranks or range(get_world_size()))
    rank = members.index(get_rank()) if get_rank() in members else None
    return _new_process_group_helper(
        _world.backend, members, rank, len(members), timeout, device_id
    )


def destroy_process_group(group=None):
    _chosen(group).shutdown()
    if group is None:
        _world.WORLD = None


def _chosen(group):
    return _world.WORLD if group is None else group


def get_rank(group=None):
    return _chosen(group).rank()


def get_world_size(group=None):
    return _chosen(group).size()


def _collective(method, arguments, group, async_op, op=ReduceOp.SUM, root=0):
    """Ranks are numbered within the group, so tests use groups of all ranks for roots."""
    work = getattr(_chosen(group), method)(*arguments, Options(async_op, root, ReduceOp(op)))
    if async_op:
        return work
    work.wait()


def all_reduce(tensor, op=ReduceOp.SUM, group=None, async_op=False):
    return _collective("allreduce", [[tensor]], group, async_op, op)


def reduce(tensor, dst, op=ReduceOp.SUM, group=None, async_op=False):
    return _collective("reduce", [[tensor]], group, async_op, op, dst)


def broadcast(tensor, src, group=None, async_op=False):
    return _collective("broadcast", [[tensor]], group, async_op, root=src)


def all_gather(tensor_list, tensor, group=None, async_op=False):
    return _collective("allgather", [[tensor_list], [tensor]], group, async_op)


def all_gather_into_tensor(output, input, group=None, async_op=False):
    return _collective("_allgather_base", [output, input], group, async_op)


def gather(tensor, gather_list=None, dst=0, group=None, async_op=False):
    outputs = [gather_list] if gather_list else []
    return _collective("gather", [outputs, [tensor]], group, async_op, root=dst)


def scatter(tensor, scatter_list=None, src=0, group=None, async_op=False):
    inputs = [scatter_list] if scatter_list else []
    return _collective("scatter", [[tensor], inputs], group, async_op, root=src)


def reduce_scatter(output, input_list, op=ReduceOp.SUM, group=None, async_op=False):
    return _collective("reduce_scatter", [[output], [input_list]], group, async_op, op)


def reduce_scatter_tensor(output, input, op=ReduceOp.SUM, group=None, async_op=False):
    return _collective("_reduce_scatter_base", [output, input], group, async_op, op)


def all_to_all(outputs, inputs, group=None, async_op=False):
    return _collective("alltoall", [outputs, inputs], group, async_op)


def all_to_all_single(output, input, output_splits=(), input_splits=(), group=None, async_op=False):
    arguments = [output, input, output_splits, input_splits]
    return _collective("alltoall_base", arguments, group, async_op)


def barrier(group=None, async_op=False):
    return _collective("barrier", [], group, async_op)


def monitored_barrier(group=None, timeout=None, wait_all_ranks=False):
    raise ValueError("only for Gloo")


def isend(tensor, dst, group=None, tag=0):
    return _chosen(group).send([tensor], dst, tag)


def _set_pg_timeout(timeout, group=None):
    raise ValueError("only for Gloo and NCCL")


def irecv(tensor, src, group=None, tag=0):
    return _chosen(group).recv([tensor], src, tag)


def send(*arguments, **options):
    isend(*arguments, **options).wait()


def recv(*arguments, **options):
    irecv(*arguments, **options).wait()


# PyTorch does this on ``import torch``; most tests have no use for it.
sys.modules["torch"].distributed = sys.modules[__name__]
for _entry in importlib.metadata.entry_points(group="torch.backends"):
    _entry.load()()
