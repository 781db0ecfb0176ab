"""Uneven tasks, balanced by a shared counter: each rank takes the next task when it is free.

    ucomm.run -n 4 examples/work_queue.py

A task is one row of the Mandelbrot set, and rows near the middle take far longer than the others.
Rank 0 holds the counter and the picture, and works like any other rank meanwhile.
"""

import sys

import numpy as np
from numpy.typing import NDArray

import ucomm

ROWS, COLUMNS, MOST_STEPS = 200, 300, 500


def escape_steps(row: int) -> NDArray[np.int32]:
    """For each point of the row, how many steps its orbit stays within radius 2."""
    steps = np.zeros(COLUMNS, np.int32)
    inside = np.arange(COLUMNS)
    point = np.linspace(-2, 1, COLUMNS) + 1j * (3 * row / (ROWS - 1) - 1.5)
    orbit = np.zeros_like(point)
    for _ in range(MOST_STEPS):
        orbit = orbit * orbit + point
        stays = abs(orbit) <= 2
        inside, orbit, point = inside[stays], orbit[stays], point[stays]
        if not inside.size:
            break
        steps[inside] += 1
    return steps


def main() -> None:
    comm = ucomm.world()
    holds = comm.rank == 0
    counter = comm.allocate_window(1 if holds else 0, np.int64)
    picture = comm.allocate_window((ROWS if holds else 0, COLUMNS), np.int32)

    rows_done = 0
    with counter.lock(0, shared=True), picture.lock(0, shared=True):
        while (row := counter.fetch_and_op(1, 0)) < ROWS:
            picture.put(escape_steps(row), 0, np.s_[row, :])
            rows_done += 1

    shares = comm.gather(rows_done)
    if holds:
        print(f"rows by rank: {shares}")
        print(f"{np.count_nonzero(picture.array == MOST_STEPS)} points are in the set")
        if sys.argv[1:]:
            np.save(sys.argv[1], picture.array)


if __name__ == "__main__":
    main()
