"""Unchanged scripts under Slurm, whose nodes are hosts 1 and 2."""

import sys

import pytest
from support.clusters import LAUNCHER, RING, RING_ON_TWO_HOSTS, interactive_shell, lines, wait_until
from support.networks import address

pytestmark = pytest.mark.cluster

TWO_BY_TWO = "-N2 --ntasks-per-node=2"
UNSHARED = {"UCOMM_JOBS_DIR": "/run"}


@pytest.fixture(scope="module")
def slurm(real_cluster):
    real_cluster.serve_slurm(1, 2)
    return real_cluster


@pytest.fixture
def srun(slurm):
    def srun(flags, code, **variables):
        command = ["srun", "--quiet", *flags.split(), sys.executable, slurm.script(code)]
        return slurm.start(0, *command, env=variables)

    yield srun
    wait_until(lambda: not slurm.pythons(), "the job's processes to end")


def test_plain_srun_makes_one_job_through_the_shared_home(srun, slurm):
    assert lines(srun(f"{TWO_BY_TWO} --mpi=none", RING).succeed()) == RING_ON_TWO_HOSTS
    assert list((slurm.folder / ".ucomm/ucomm-jobs-0").iterdir()) == []


@pytest.mark.parametrize("plugin", ["pmi2", "pmix"])
def test_with_an_mpi_plugin_no_file_is_shared(srun, plugin):
    job = srun(f"{TWO_BY_TWO} --mpi={plugin}", RING, **UNSHARED).finish()
    assert (job.returncode, lines(job.out)) == (0, RING_ON_TWO_HOSTS), job.err


def test_a_given_store_and_token_serve_as_well(srun):
    job = srun(TWO_BY_TWO, RING, UCOMM_STORE=f"{address(1)}:29400", UCOMM_TOKEN="t", **UNSHARED)
    assert lines(job.succeed()) == RING_ON_TWO_HOSTS


def test_without_any_of_these_the_ranks_say_why(srun):
    job = srun("-N2 -n2", "say(join().size)", UCOMM_JOIN_TIMEOUT="2", **UNSHARED).finish()
    assert (job.returncode, job.out) == (1, "")
    assert "on host host2 as one of 2 ranks" in job.err
    assert "no invitation in folder /run/ucomm-jobs-0" in job.err and "UCOMM_JOBS_DIR" in job.err


def test_rank_0_has_left_the_job_but_keeps_its_node_until_the_others_are_done(srun):
    code = """
        import ucomm
        comm = join()
        first = comm.bcast(os.getpid())
        if comm.rank == 1:
            try:
                comm.recv(0)
            except ucomm.RankFailedError:
                time.sleep(1)
                state = "R"
                while state == "R":  # as it is for a moment whenever it looks at the others
                    state = open(f"/proc/{first}/stat").read().rpartition(")")[2].split()[0]
                say(state)
    """
    assert srun("-N2 -n2", code).succeed() == "S\n"


def test_the_one_shell_of_an_interactive_step_does_not_wait_for_other_tasks(slurm):
    with interactive_shell(slurm) as type_in:
        type_in("srun -N1 -n2 --pty env PS1='in$((6*7))' bash --norc -i\n", "in42")
        type_in(f"{sys.executable} {slurm.script('join()')}\n", "the shell of 'srun --pty'")
        type_in("exit\n", "exit")
        wait_until(lambda: slurm.start(0, "squeue", "-h").succeed() == "", "the step's end")


def test_a_batch_script_runs_alone_and_its_steps_are_jobs_of_their_own(slurm):
    run = f"{sys.executable} {slurm.script('say(sys.argv[1], join().allgather(sys.argv[1]))')}"
    ring = slurm.script(RING)
    batch = f"""
        {run} batch
        srun --overlap -N1 -n2 {run} a & srun --overlap -N2 -n2 {run} b; wait
        export UCOMM_TOKEN=secret
        srun -N2 -n2 sh -c '{" ".join(LAUNCHER)} -n 2 --nnodes 2 --node-rank $SLURM_NODEID \\
            --store {address(1)}:29400 {ring}'
    """
    out = slurm.folder / "batch.out"
    slurm.start(0, "sbatch", "-Q", "-N2", "-n4", "-o", out, "--wrap", batch).succeed()
    expected = ["batch ['batch']", *["a ['a', 'a']", "b ['b', 'b']"] * 2, *RING_ON_TWO_HOSTS]

    def has_ended():
        return slurm.start(0, "squeue", "-h").succeed() == ""

    wait_until(has_ended, "the batch job")
    assert lines(out.read_text()) == sorted(expected)


def test_a_batch_job_that_a_rank_has_submitted_is_one_of_its_own(srun, slurm):
    run = f"{sys.executable} {slurm.script('say(sys.argv[1], join().size)')}"
    out = slurm.folder / "submitted.out"
    submit = ["sbatch", "-Q", "-N2", "-n2", "-o", str(out), "--wrap"]
    submit.append(f"{run} batch; srun -N2 -n2 {run} step")
    srun("-N2 -n2", f"if join().rank == 1: subprocess.run({submit}, check=True)").succeed()
    wait_until(lambda: slurm.start(0, "squeue", "-h").succeed() == "", "the batch job")
    assert lines(out.read_text()) == ["batch 1", "step 2", "step 2"]
