"""A short run of scripts/stress, and the proof that each of its checks can fail."""

from pathlib import Path

import pytest

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}

COMPLAINTS = {
    "result": "WrongResult",
    "hang": "a hang",
    "alarm": "DeadlockError",
    "memory": "growth in heap",
    "descriptors": "growth in descriptors",
    "orphan": "orphan processes",
    "segment": "orphan segments",
    "agreement": "a disagreement",
}


@pytest.fixture
def stress(start):
    return lambda options: start("-m", "stress", *options.split(), env=ENVIRONMENT)


@pytest.mark.slow
def test_random_programs_with_and_without_kills(stress):
    calm = stress("--seed 1 --jobs 3 --ranks 4 --rounds 8 --steps 50 --pauses 1 --fork")
    hasty = stress("--seed 1 --jobs 3 --ranks 3 --rounds 2 --interrupts 0.5 --fork")
    deadly = stress("--seed 4 --jobs 3 --ranks 4 --kills 2")
    assert "3 jobs" in calm.succeed() and "Most growth" in calm.out
    assert "3 jobs" in hasty.succeed() and " interrupts" in hasty.out
    assert "3 jobs" in deadly.succeed() and "From a kill to an error" in deadly.out


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(fault, marks=[pytest.mark.unsanitized] * (fault == "memory"))
        for fault in COMPLAINTS
    ],
)
def test_a_planted_fault_is_found(stress, fault):
    patience = {"hang": 1, "orphan": 5}.get(fault, 30)
    options = "--seed 3 --ranks 2 --threads 1 --steps 10 --deadlocks 0 --fork"
    run = stress(f"{options} --patience {patience} --plant {fault}").finish()
    assert run.returncode == 1 and COMPLAINTS[fault] in run.out, run.out + run.err
    assert run.out.endswith(f"--plant {fault} --seed 3 --jobs 1\n")
