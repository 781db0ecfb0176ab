"""The forms of a buffer argument that has a count for each block."""

import numpy as np
import pytest
from support.ranks import on_ranks


@on_ranks(1, ["shm"])
def test_counts_may_be_any_sequence_of_integers_and_for_any_number_of_blocks(comm):
    from ucomm import MPI

    forms = (
        list,
        tuple,
        np.int64,
        np.int32,
        np.uint8,
        lambda values: np.array(values, ">i4"),
        lambda values: np.repeat(values, 2)[::2],
        lambda values: [np.int16(value) for value in values],
    )
    pair = MPI.DOUBLE.Create_contiguous(2).Commit()
    for blocks in 2, 16, 17, 40:  # the parser's own table holds 16
        loops = MPI.COMM_SELF.Create_dist_graph_adjacent([0] * blocks, [0] * blocks)
        x = np.arange(2.0 * blocks)
        expected = x.reshape(blocks, 2)[::-1].ravel().tolist()
        backwards = np.arange(blocks)[::-1]
        for form in forms:
            out = np.zeros_like(x)
            loops.Neighbor_alltoallv(x, [out, form([2] * blocks), form(2 * backwards), MPI.DOUBLE])
            assert out.tolist() == expected
            out = np.zeros_like(x)
            loops.Neighbor_alltoallv(x, [out, (form([1] * blocks), form(backwards)), pair])
            assert out.tolist() == expected
        out = np.zeros_like(x)
        loops.Neighbor_alltoallw(
            [x, [2] * blocks, 16 * np.arange(blocks), [MPI.DOUBLE] * blocks],
            [out, [1] * blocks, 16 * backwards, [pair] * blocks],
        )
        assert out.tolist() == expected
        with pytest.raises(ValueError, match=f"needs {blocks} counts, but got {blocks + 1}"):
            loops.Neighbor_alltoallv(x, [out, np.ones(blocks + 1, int)])
