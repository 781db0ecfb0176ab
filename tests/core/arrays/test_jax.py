"""JAX's CPU arrays as payloads. Each test imports it, so that only a run asks for it."""

import tracemalloc

import numpy as np
import pytest
from support.ranks import LARGE, assert_same, on_ranks, passed_on

import ucomm

pytestmark = pytest.mark.libraries


def jax_arrays():
    import jax.numpy as jnp

    for dtype in "uint8", "int32", "float16", "bfloat16", "float32", "complex64":
        for shape in (2, 3), (), (0, 3), (2, 1, 3, 1, 2, 1, 2):
            values = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape)
            yield jnp.asarray(values.astype(jnp.dtype(dtype)))
    yield jnp.arange(LARGE // 4)


@on_ranks(2)
def test_arrays_arrive_as_jax_arrays(comm):
    for x in jax_arrays():
        assert_same(passed_on(comm, x), x)
        assert_same(passed_on(comm, {"inside": [x]})["inside"][0], x)


@on_ranks(2)
def test_collectives_give_jax_arrays_or_fill_a_numpy_out(comm):
    for x in jax_arrays():
        assert_same(comm.allreduce(x), x + x)
        assert_same(comm.allreduce({"layer": [x]})["layer"][0], x + x)
        assert_same(comm.bcast(x if comm.rank else None, 1), x)
        for part in comm.gather(x) or ():
            assert_same(part, x)
        out = np.zeros(x.shape, x.dtype)
        assert comm.allreduce(x, out=out) is out
        assert_same(out, np.asarray(x + x))


@on_ranks(2, ["shm"])
def test_an_array_still_being_computed_is_read_when_it_is_ready(comm):
    import jax.numpy as jnp

    ones = jnp.ones((700, 700))
    assert (np.asarray(comm.allreduce(ones @ ones)) == 1400).all()


@on_ranks(2, ["shm"])
def test_the_arrays_of_a_tree_are_not_copied_into_its_pickle(comm):
    import jax.numpy as jnp

    tree = {"weights": jnp.arange(LARGE)}
    passed_on(comm, tree)
    tracemalloc.start()
    result = passed_on(comm, tree)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < LARGE
    assert_same(result["weights"], tree["weights"])


@on_ranks(2, ["shm"])
def test_random_keys_and_narrow_numbers_are_pickled(comm):
    import jax

    assert passed_on(comm, jax.random.key(comm.rank)) == jax.random.key(1 - comm.rank)
    for dtype in "int4", "float8_e4m3fn", "bool":
        x = jax.numpy.arange(4).astype(dtype)
        assert_same(passed_on(comm, x), x)


def test_an_array_sharded_over_several_devices_arrives_whole():
    def rank(comm):
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices("cpu"), ("rows",))
        rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
        x = jax.device_put(np.arange(4), rows)
        comm.send(x, 0)
        return len(x.devices()), comm.recv().tolist()

    assert ucomm.spawn(rank, n=1) == [(2, [0, 1, 2, 3])]


@on_ranks(2, ["shm"])
def test_a_jax_array_is_never_written(comm):
    import jax.numpy as jnp

    x = jnp.arange(3)
    with pytest.raises(ValueError, match="read-only"):
        comm.irecv(out=x)
    with pytest.raises(ValueError, match="read-only"):
        comm.allreduce(x, out=x)
    assert x.tolist() == [0, 1, 2]
