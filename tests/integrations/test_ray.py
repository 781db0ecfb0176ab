"""The Ray example, on a real Ray that has no network but loopback."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support.networks import ISOLATED

pytestmark = pytest.mark.libraries

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_actors.py"


def test_every_actor_gets_the_solution_of_the_whole_problem(start):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for Ray's sockets
        settings = {
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which makes its address loopback
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "HOME": folder,
        }
        job = start(EXAMPLE, before=ISOLATED, env=settings)
        out, err = job.communicate(timeout=240)
    assert job.returncode == 0, (out + err).decode()

    generators = [np.random.default_rng(rank) for rank in range(3)]
    x = np.concatenate([rng.normal(size=(1000, 4)) for rng in generators])
    y = x @ np.arange(4) + np.concatenate([rng.normal(size=1000) for rng in generators])
    solutions = [json.loads(text) for text in re.findall(r"rank \d: (.*)", out.decode())]
    np.testing.assert_allclose(solutions, [np.linalg.lstsq(x, y)[0]] * 3, atol=1e-6)
