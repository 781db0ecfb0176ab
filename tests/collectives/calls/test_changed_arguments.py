"""A repeated call sees an argument that was changed in place since the last one."""

import numpy as np
from support.ranks import front, on_ranks


class Counter:
    value = 0

    def __index__(self):
        return self.value

    __int__ = __index__

    def __iadd__(self, step):
        self.value += step
        return self


@on_ranks(3, ["shm"])
def test_a_root_that_is_counted_up(native):
    _, comm = front(native)
    native.barrier()
    x, one, all_three = np.full(3, native.rank), np.zeros(1, int), np.zeros(3, int)

    def broadcast(call):
        y = x.copy()
        call(y)
        return y[0]

    def reached(call):
        all_three[:] = -1
        call()
        return native.allgather(bool(all_three[0] >= 0)).index(True)

    for root_of in (
        lambda root: broadcast(lambda y: native.bcast(y, root, out=y)),
        lambda root: broadcast(lambda y: comm.Bcast(y, root)),
        lambda root: native.scatter(x, root, out=one)[0],
        lambda root: reached(lambda: native.reduce(x, root=root, out=all_three)),
        lambda root: reached(lambda: native.gather(x[:1], root, out=all_three)),
    ):
        for root in np.array(0), Counter():
            for expected in range(3):
                assert [root_of(root), root_of(root)] == [expected, expected]
                root += 1


@on_ranks(1, ["shm"])
def test_a_halo_width_that_is_counted_up(comm):
    cart, width = comm.cart([1], periods=True), Counter()
    for _ in range(3):
        width += 1
        grid = np.pad(np.arange(1, 11 - 2 * width.value), width.value)
        expected = np.pad(np.arange(1, 11 - 2 * width.value), width.value, "wrap")
        assert cart.halo_exchange(grid, (width,)).tolist() == expected.tolist()


@on_ranks(2, ["shm"])
def test_a_dict_whose_keys_and_arrays_change(comm):
    tree = {"a": np.ones(2), "b": np.full(2, 10.0)}
    comm.allreduce(tree, out=tree)
    tree["a"] = np.full(3, 100.0)
    comm.allreduce(tree, out=tree)
    tree["c"] = tree.pop("b")
    if comm.rank:
        tree["a"] = tree.pop("a")
    assert comm.allreduce(tree, out=tree) is tree
    assert {key: x.tolist() for key, x in tree.items()} == {"a": [400] * 3, "c": [80] * 2}
