"""The environments that Slurm gives, under a shell that has its step daemon's title."""

import time

import pytest

from ucomm.bootstrap.wireup.launcher_env import detect_launcher
from ucomm.bootstrap.wireup.oob import PrivateFile

STEP = {
    "SLURM_CLUSTER_NAME": "first",
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_JOB_NUM_NODES": "2",
    "SLURM_SRUN_COMM_HOST": "192.0.2.1",
    "SLURM_SRUN_COMM_PORT": "40001",
    "ENVIRONMENT": "BATCH",
}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "RANK": "2", "WORLD_SIZE": "4"}
SUBMITTERS = {
    "srun": {},
    "a rank that has joined": {"UCOMM_OWNER": "-/1/4194304"},
    "ucomm.run": {
        "UCOMM_STORE": "a:1",
        "UCOMM_RANK": "2",
        "UCOMM_SIZE": "4",
        "UCOMM_TOKEN": "t",
        "UCOMM_OWNER": "a:1/2/4194304",
    },
    "torchrun": TORCHRUN,
    "Open MPI": {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "2", "PMIX_RANK": "2"},
}


@pytest.fixture
def place(python):
    """The rank and size that a process finds within a task of that step."""

    def place(step, variables, inside=""):
        code = "from ucomm.bootstrap.wireup.environment import *\n"
        code += "print((read_rank_info() or ())[1:3])"
        task = ["sh", "-c", f'{inside} "$@"; exit $?', "task"]
        daemon = f"""exec -a 'slurmstepd: [8.{step}]' sh -c '"$@"; exit $?' - "$@" """
        return python(code, before=["bash", "-c", daemon, "-", *task], env=variables).succeed()

    return place


@pytest.mark.parametrize("submitter", SUBMITTERS)
def test_a_job_that_a_rank_has_submitted_is_no_part_of_that_ranks_job(place, submitter):
    assert place("batch", STEP | SUBMITTERS[submitter]) == "()\n"
    assert place("0", STEP | SUBMITTERS[submitter]) == "(1, 2)\n"


def test_a_batch_script_ignores_the_submitters_pmi(place):
    assert place("batch", STEP | {"PMI_FD": "9", "PMI_RANK": "1", "PMI_SIZE": "2"}) == "()\n"


def test_a_launcher_within_the_batch_script_counts_though_it_says_what_the_submitters_did(place):
    inherited = STEP | TORCHRUN | {"TORCHELASTIC_ERROR_FILE": "old"}
    assert place("batch", inherited, "TORCHELASTIC_ERROR_FILE=new") == "(2, 4)\n"


def test_without_a_daemon_in_sight_a_step_larger_than_its_job_is_left_over(monkeypatch):
    monkeypatch.setattr("ucomm._util.processes.ancestors", list)
    monkeypatch.setattr("os.environ", STEP)
    assert detect_launcher().size == 2
    monkeypatch.setattr("os.environ", STEP | {"SLURM_JOB_NUM_NODES": "1"})
    assert detect_launcher() is None


@pytest.mark.parametrize(
    ("difference", "invitation"),
    [
        ({"SLURM_SRUN_COMM_PORT": "40002", "SLURM_SRUN_COMM_HOST": "198.51.100.1"}, "come"),
        ({"SLURM_STEP_ID": "1"}, None),
        ({"SLURM_CLUSTER_NAME": "second"}, None),
    ],
)
def test_just_the_nodes_of_one_step_share_a_file(monkeypatch, tmp_path, difference, invitation):
    def oob(variables):
        monkeypatch.setattr("os.environ", variables | {"UCOMM_JOBS_DIR": str(tmp_path)})
        return PrivateFile(detect_launcher())

    oob(STEP).put("come", time.monotonic())
    assert oob(STEP | difference).get(time.monotonic()) == invitation
