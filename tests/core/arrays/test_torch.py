"""PyTorch's CPU tensors as payloads. Each test imports it, so that only a run asks for it."""

import tracemalloc

import numpy as np
import pytest
from support.ranks import LARGE, on_ranks, passed_on

import ucomm

pytestmark = pytest.mark.libraries


def assert_same_tensor(actual, expected):
    import torch

    assert type(actual) is torch.Tensor and not actual.requires_grad
    torch.testing.assert_close(actual, expected.detach(), rtol=0, atol=0)


def awkward_tensors():
    import torch

    grid = torch.arange(24.0).reshape(2, 3, 4)
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
    for name in names.split():
        x = grid.to(getattr(torch, name))
        yield from (x, x.permute(2, 0, 1), x[1:, :, ::2], x[1, 1, 1], x[:0], x[0, 0].expand(3, 4))
    spiral = torch.complex(grid, grid + 1)
    yield from (spiral.conj(), spiral.conj().imag, grid.reshape(2, 1, 3, 1, 2, 1, 2))
    yield from (grid.clone().requires_grad_(), grid.clone().requires_grad_() * 2)
    yield torch.arange(LARGE // 4, dtype=torch.float32).reshape(1000, -1).T


@on_ranks(2)
def test_tensors_arrive_as_tensors_without_history(comm):
    for x in awkward_tensors():
        assert_same_tensor(passed_on(comm, x), x)
        assert_same_tensor(passed_on(comm, {"inside": (x,)})["inside"][0], x)


@on_ranks(2)
def test_tensors_go_through_collectives_with_and_without_out(comm):
    import torch

    for x in awkward_tensors():
        op, total = ("lor", x) if x.dtype is torch.bool else ("sum", x + x)
        assert_same_tensor(comm.allreduce(x, op), total)
        assert_same_tensor(comm.bcast(x if comm.rank else None, 1), x)
        for part in comm.gather(x, 1) or ():
            assert_same_tensor(part, x)

        room = torch.zeros((2, *x.shape, 2), dtype=x.dtype)
        stacked, out = room[..., 0], room[0, ..., 0]
        assert comm.allreduce(x, op, out=out) is out
        assert_same_tensor(out, total)
        assert comm.bcast(x if comm.rank else None, 1, out=out) is out
        assert_same_tensor(out, x)
        if comm.gather(x, 1, out=stacked) is stacked:
            assert_same_tensor(stacked, torch.stack([x, x]))
        else:
            assert comm.rank == 0
        assert not room[..., 1].any()


@on_ranks(2, ["shm"])
def test_parameters_and_gradients_are_combined_in_place(comm):
    import torch

    def model_of(rank):
        torch.manual_seed(rank)
        return torch.nn.Linear(3, 2)

    model = model_of(comm.rank)
    assert_same_tensor(passed_on(comm, model.weight), model_of(1 - comm.rank).weight)
    parameters = dict(model.named_parameters())
    comm.bcast(parameters, out=parameters)
    assert torch.equal(model.weight, model_of(0).weight) and model.weight.requires_grad

    model(torch.arange(3.0) * (comm.rank + 1)).sum().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    comm.allreduce(gradients, "mean", out=gradients)
    assert model.weight.grad.tolist() == [[0, 1.5, 3]] * 2
    comm.allreduce(model.bias, out=model.bias)
    assert torch.equal(model.bias, 2 * model_of(0).bias)


@on_ranks(2)
def test_a_module_arrives_trainable_and_is_not_copied_into_its_pickle(comm):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1000, 1000), torch.nn.Linear(1000, 1000))
    model[1].weight = model[0].weight
    tracemalloc.start()
    result = passed_on(comm, model)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < model[0].weight.nbytes // 4
    assert result[1].weight is result[0].weight and torch.equal(result[0].weight, model[0].weight)
    result(torch.ones(1000)).sum().backward()
    assert result[0].weight.grad.any()


@on_ranks(2, ["shm"])
def test_a_slice_travels_without_the_rest_of_its_storage(comm):
    import torch

    status = ucomm.Status()
    assert passed_on(comm, [torch.arange(10**6)[5:8]], status=status)[0].tolist() == [5, 6, 7]
    assert status.nbytes < 1000


@on_ranks(2, ["shm"])
def test_ranks_may_use_different_libraries_and_each_gets_its_own(comm):
    import ml_dtypes
    import torch

    for name in "float32", "bfloat16":
        tensor = torch.arange(4, dtype=getattr(torch, name))
        array = np.arange(4).astype(getattr(ml_dtypes, name, name))
        x = (tensor, array)[comm.rank]
        for total in comm.allreduce(x), comm.allreduce([x])[0]:
            assert (type(total), total.dtype, total.tolist()) == (type(x), x.dtype, [0, 2, 4, 6])
        out = x * 0
        assert passed_on(comm, x, out=out) is out and out.tolist() == [0, 1, 2, 3]
    assert_same_tensor(passed_on(comm, torch.ones(2), out=torch.zeros(3)), torch.ones(2))


@on_ranks(2, ["shm"])
def test_tensors_that_are_not_plain_memory_are_pickled(comm):
    import torch

    dense = torch.eye(3)
    assert_same_tensor(passed_on(comm, dense.to_sparse()).to_dense(), dense)
    narrow = passed_on(comm, dense.to(torch.float8_e4m3fn))
    assert narrow.dtype is torch.float8_e4m3fn and torch.equal(narrow.float(), dense)
    assert passed_on(comm, dense.to("meta")).is_meta


@on_ranks(2, ["shm"])
def test_tensors_that_cannot_be_written_are_refused_as_out(comm):
    import torch

    for kind, text, out in [
        (ValueError, "conjugated", torch.zeros(2, dtype=torch.complex64).conj()),
        (ValueError, "share memory", torch.zeros(1).expand(2)),
        (ValueError, "share memory", torch.zeros(3).unfold(0, 2, 1)),
        (TypeError, "plain data", torch.eye(2).to_sparse()),
    ]:
        with pytest.raises(kind, match=text):
            comm.irecv(out=out)
    with pytest.raises(TypeError, match=r"bfloat16.*float16"):
        passed_on(comm, torch.ones(2).bfloat16(), out=torch.ones(2).half())


def backward_after(call, saved=None):
    """The gradients of a product with ``saved``, which is passed to ``call`` before backward."""
    import torch

    weights = torch.ones(2, requires_grad=True)
    saved = torch.full((2,), 3.0) if saved is None else saved
    loss = (weights * saved).sum()
    call(saved)
    loss.backward()
    return weights.grad.tolist()


def assert_noticed(write, saved=None):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward_after(write, saved)


@on_ranks(2, ["shm"])
def test_autograd_notices_that_a_saved_tensor_was_an_out(comm):
    import torch

    window, x = comm.allocate_window(2, np.float32), torch.ones(2)
    window.fence()
    for write in (
        lambda out: comm.allreduce(out, out=out),
        lambda out: comm.iallreduce([x], out=[out]).wait(),
        lambda out: comm.allreduce(x, torch.add, out=out),
        lambda out: comm.bcast(x, out=out),
        lambda out: comm.allgather(x[:1], out=out),
        lambda out: comm.alltoallw([x[:1], x[1:]], [out[:1], out[1:]]),
        lambda out: passed_on(comm, {"a": x}, out={"a": out.detach()}),
        lambda out: window.get(out, 0),
        lambda out: window.get(ucomm.BufferRegion(ucomm.BufferRegion(out)), 0),
        lambda out: window.iget(out, 0).wait(),
        lambda out: window.get_accumulate(x, 0, out=out),
    ):
        assert_noticed(write)
    assert backward_after(comm.allreduce) == [3, 3]
    window.free()
    with torch.inference_mode():
        uncounted = torch.ones(2)
    assert comm.allreduce(uncounted, out=uncounted).tolist() == [2, 2]


@on_ranks(2, ["shm"])
def test_autograd_notices_what_mpi_calls_write(comm):
    import torch

    from ucomm import MPI

    world, other, x = MPI.COMM_WORLD, 1 - comm.rank, torch.ones(2)
    win = MPI.Win.Allocate(8, comm=world)
    win.Fence()

    def receive(buffer):
        request = world.Isend(x, other)
        world.Recv(buffer, other)
        request.Wait()

    def receive_matched(out):
        request = world.Isend(x, other)
        world.Mprobe(other).Recv(out)
        request.Wait()

    for write in (
        receive,
        receive_matched,
        lambda out: receive([out.detach(), 2, MPI.FLOAT]),
        lambda out: receive([MPI.buffer(MPI.buffer.frombuffer(out))[:], MPI.FLOAT]),
        lambda out: receive(ucomm.BufferRegion(out)),
        lambda out: world.Sendrecv_replace(out, other, source=other),
        lambda out: world.Allreduce(MPI.IN_PLACE, out),
        lambda out: world.Iallreduce(x, out).Wait(),
        lambda out: [world.Bcast(out, root) for root in (0, 1)],
        lambda out: world.Allgatherv(x[:1], [out, [1, 1]]),
        lambda out: world.Alltoallw(
            *([each, [1, 1], [0, 4], [MPI.FLOAT] * 2] for each in (x, out))
        ),
        lambda out: MPI.SUM.Reduce_local(x, out),
        lambda out: MPI.FLOAT.Unpack(bytes(8), 0, out, world),
        lambda out: MPI.buffer.frombuffer(out).__setitem__(0, 1),
        lambda out: win.Get(out, 0),
        lambda out: win.Get_accumulate(x, out, 0),
        lambda out: win.Compare_and_swap(x[:1], x[:1], out[:1], 0),
    ):
        assert_noticed(write)
    for read in (
        lambda saved: world.Allreduce(saved, x),
        lambda saved: world.Sendrecv([MPI.buffer.frombuffer(saved), "f"], other, 0, x, other),
        lambda saved: win.Accumulate(saved, 0),
    ):
        assert backward_after(read) == [3, 3]
    win.Free()

    out = torch.ones(2)
    for requests in (
        [world.Allreduce_init(x, out)],
        [world.Recv_init(out, other), world.Send_init(x, other)],
    ):
        for _ in range(2):
            assert_noticed(
                lambda _, each=requests: (MPI.Prequest.Startall(each), MPI.Request.Waitall(each)),
                out,
            )


@on_ranks(2)
def test_autograd_notices_a_write_to_an_exposed_tensor_when_it_is_synchronized(comm):
    import torch

    other, x, exposed = 1 - comm.rank, np.ones(2, np.float32), torch.full((2,), 3.0)
    window = comm.window(exposed)

    def fenced(access):
        window.fence()
        access(x.copy(), other)
        window.fence(last=True)

    def posted(_):
        window.post([other])
        window.start([other])
        window.put(x, other)
        window.complete()
        window.wait()

    def locked(then):
        comm.barrier()
        with window.lock(other):
            window.accumulate(x, other)
        comm.barrier()
        then()

    def lock_own():
        with window.lock(comm.rank):
            pass

    assert backward_after(lambda _: fenced(window.get), exposed) == [3, 3]
    assert_noticed(lambda _: fenced(window.put), exposed)
    assert_noticed(posted, exposed)
    assert_noticed(lambda _: locked(lock_own), exposed)
    assert_noticed(lambda _: locked(window.flush), exposed)
    assert_noticed(lambda _: locked(window.free), exposed)

    handle = ucomm.core.MemoryHandle(exposed)
    key = ucomm.core.RemoteKey(handle.pack())
    assert_noticed(lambda _: (key.put(x), handle.close()), exposed)


@on_ranks(2, ["shm"])
def test_autograd_notices_a_write_to_a_tensor_in_an_mpi_window(comm):
    import torch

    from ucomm import MPI

    world, other, exposed = MPI.COMM_WORLD, 1 - comm.rank, torch.ones(2)

    def put(win, displacement, then):
        world.Barrier()
        win.Lock(other)
        win.Put(np.ones(2, np.float32), other, displacement)
        win.Unlock(other)
        world.Barrier()
        then()

    created = MPI.Win.Create(exposed, comm=world)
    assert backward_after(lambda _: created.Sync(), exposed) == [1, 1]
    assert_noticed(lambda _: put(created, 0, created.Sync), exposed)
    assert_noticed(lambda _: put(created, 0, created.Free), exposed)
    dynamic = MPI.Win.Create_dynamic(comm=world)
    dynamic.Attach(exposed)
    address = world.allgather(MPI.Get_address(exposed))[other]
    assert_noticed(lambda _: put(dynamic, address, lambda: dynamic.Detach(exposed)), exposed)
    dynamic.Free()


@on_ranks(2, ["shm"])
def test_a_subclass_with_its_own_arithmetic_is_reduced_by_it(comm):
    import torch

    class Logarithms(torch.Tensor):
        def __add__(self, other):
            return torch.logaddexp(*(x.as_subclass(torch.Tensor) for x in (self, other)))

    x = torch.zeros(2).as_subclass(Logarithms)
    assert np.allclose(comm.allreduce(x).tolist(), np.log(2))
    assert type(comm.scatter(x)).__name__ == "Logarithms"
    with pytest.raises(TypeError, match="Logarithms"):
        comm.allreduce(x, out=x)
