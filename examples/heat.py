"""Heat spreading through a plate: a 2-D stencil with halo exchange, and checkpoints.

    ucomm.run -n 4 examples/heat.py [folder]

The ranks form a grid, and each holds one tile of the plate inside a frame of ghost cells. With a
folder, they save the plate there every 100 steps. Run it again after a kill, on any number of
ranks, and it goes on from the latest of those files.
"""

import sys
from pathlib import Path

import numpy as np

import ucomm

ROWS, COLUMNS = 200, 250
STEPS = 500
DIFFUSION = 0.2


def main() -> None:
    cart = ucomm.world().cart((0, 0))  # zeros let ucomm choose the grid's shape
    rows = np.array_split(np.arange(ROWS), cart.dims[0])[cart.coords[0]]
    columns = np.array_split(np.arange(COLUMNS), cart.dims[1])[cart.coords[1]]

    # Ghost cells at the plate's edge are never written, which holds the edge at 0 degrees.
    grid = np.zeros((len(rows) + 2, len(columns) + 2))
    tile = grid[1:-1, 1:-1]
    tile[np.hypot(rows[:, None] - 80, columns - 110) < 60] = 100  # a hot disc

    folder, done = Path(sys.argv[1]) if len(sys.argv) > 1 else None, 0
    if folder:
        folder.mkdir(exist_ok=True)
        done = cart.bcast(max((int(file.stem) for file in folder.glob("[0-9]*.npy")), default=0))
        if done:
            cart.load(folder / f"{done}.npy", out=tile)

    for step in range(done + 1, STEPS + 1):
        cart.halo_exchange(grid)
        around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
        tile += DIFFUSION * (around - 4 * tile)
        if step % 100 == 0:
            total = cart.allreduce(float(tile.sum()))
            if cart.rank == 0:
                print(f"step {step}: mean temperature {total / (ROWS * COLUMNS):.6f}")
            if folder:
                cart.save(folder / f"{step}.npy", tile)  # which appears only when it is whole


if __name__ == "__main__":
    main()
