"""`examples/heat.py` with mpi4py: a `Sendrecv` in each direction, with a datatype for columns."""

import numpy as np
from mpi4py import MPI

from bench.examples import original

plate = original("heat")
dims = MPI.Compute_dims(MPI.COMM_WORLD.size, 2)
cart = MPI.COMM_WORLD.Create_cart(dims)
rows, columns = (
    np.array_split(np.arange(length), parts)[index]
    for length, parts, index in zip((plate.ROWS, plate.COLUMNS), dims, cart.coords, strict=True)
)
grid = np.zeros((len(rows) + 2, len(columns) + 2))
tile = grid[1:-1, 1:-1]
tile[np.hypot(rows[:, None] - 80, columns - 110) < 60] = 100

width = grid.shape[1]
column = MPI.DOUBLE.Create_vector(len(rows), 1, width).Commit()
across = [(grid[index, 1:-1], MPI.DOUBLE) for index in (0, 1, -2, -1)]
down = [(grid.ravel()[width + index % width :], 1, column) for index in (0, 1, -2, -1)]
axes = (cart.Shift(0, 1), across), (cart.Shift(1, 1), down)

for step in range(1, plate.STEPS + 1):
    for (before, after), (first_ghosts, first, last, last_ghosts) in axes:
        cart.Sendrecv(first, before, 0, last_ghosts, after, 0)
        cart.Sendrecv(last, after, 1, first_ghosts, before, 1)
    around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
    tile += plate.DIFFUSION * (around - 4 * tile)
    if step % 100 == 0:
        mean = cart.allreduce(float(tile.sum())) / (plate.ROWS * plate.COLUMNS)
        if cart.rank == 0:
            print(f"step {step}: mean temperature {mean:.6f}")
