"""Each example, launched as a user would, gives the answer of one process."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
TIME_LIMIT = 120


def run_example(name, ranks, *arguments):
    command = [sys.executable, "-m", "ucomm.run", "-n", str(ranks), EXAMPLES / name, *arguments]
    job = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIME_LIMIT
    )
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


def numbers(pattern, output):
    return [float(text) for text in re.findall(pattern, output, re.MULTILINE)]


@pytest.mark.slow
def test_training_on_four_ranks_matches_one_and_uses_shared_memory():
    alone, together = run_example("train.py", 1), run_example("train.py", 4)

    assert numbers(r"^epoch +(\d+):", together) == [5, 10, 15, 20, 25, 30]
    # The last batch of an epoch has 29 images, so unequal shares are covered too.
    losses = r"loss ([\d.]+)"
    assert numbers(losses, together) == pytest.approx(numbers(losses, alone), abs=2e-6)
    test_accuracy = r"^test: .* accuracy ([\d.]+)%"
    [accuracy] = numbers(test_accuracy, together)
    assert [accuracy] == numbers(test_accuracy, alone)
    assert accuracy > 95
    assert sum(numbers(r"^allreduce\.shm_\w+: (\d+) calls", together)) > 0


@pytest.fixture(scope="module")
def plate():
    rows, columns = np.indices((200, 250))
    heat = np.where((rows - 80) ** 2 + (columns - 110) ** 2 < 60**2, 100.0, 0.0)
    for _ in range(500):
        framed = np.pad(heat, 1)
        heat += 0.2 * (np.diff(framed, 2, axis=0)[:, 1:-1] + np.diff(framed, 2, axis=1)[1:-1])
    return heat


@pytest.mark.lengthy
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_heat_matches_the_stencil_on_the_whole_plate(ranks, plate, tmp_path):
    output = run_example("heat.py", ranks, tmp_path)

    np.testing.assert_allclose(np.load(tmp_path / "500.npy"), plate, rtol=1e-10)
    assert numbers(r"^step 500: .* ([\d.]+)$", output) == pytest.approx([plate.mean()], abs=1e-6)


@pytest.mark.slow
def test_heat_restarts_on_another_number_of_ranks(plate, tmp_path):
    run_example("heat.py", 4, tmp_path)
    for step in 400, 500:
        (tmp_path / f"{step}.npy").unlink()

    assert numbers(r"^step (\d+)", run_example("heat.py", 3, tmp_path)) == [400, 500]
    np.testing.assert_allclose(np.load(tmp_path / "500.npy"), plate, rtol=1e-10)


@pytest.mark.lengthy
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_fft_matches_numpy_on_the_whole_field(ranks, tmp_path):
    output = run_example("fft.py", ranks, tmp_path / "spectrum.npy")

    field = np.stack([np.random.default_rng(plane).normal(size=(45, 64)) for plane in range(50)])
    np.testing.assert_allclose(np.load(tmp_path / "spectrum.npy"), np.fft.fftn(field), atol=1e-9)
    assert numbers(r"([\d.]+) in", output) == pytest.approx([np.sum(field**2)] * 2, abs=1e-3)


@pytest.mark.lengthy
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_sort_orders_all_keys_and_shares_them_evenly(ranks, tmp_path):
    output = run_example("sort.py", ranks, tmp_path / "sorted.npy")

    keys = [np.random.default_rng(rank).lognormal(size=250_000) for rank in range(ranks)]
    np.testing.assert_array_equal(np.load(tmp_path / "sorted.npy"), np.sort(keys, axis=None))
    assert numbers(r"(\d+) keys", output) == pytest.approx([250_000] * ranks, rel=0.05)


@pytest.mark.lengthy
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_work_queue_does_every_row_once(ranks, tmp_path):
    output = run_example("work_queue.py", ranks, tmp_path / "picture.npy")

    points = np.linspace(-2, 1, 300) + 1j * (3 * np.arange(200)[:, None] / 199 - 1.5)
    orbits, steps, inside = np.zeros_like(points), np.zeros(points.shape, int), True
    for _ in range(500):
        orbits = np.where(inside, orbits * orbits + points, 3)
        steps += (inside := abs(orbits) <= 2)
    # Rounding can move the step at which a chaotic orbit escapes.
    assert np.mean(np.load(tmp_path / "picture.npy") != steps) < 1e-3
    shares = numbers(r"(\d+)[],]", output)
    assert len(shares) == ranks and sum(shares) == 200
