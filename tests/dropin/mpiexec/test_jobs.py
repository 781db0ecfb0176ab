"""``ucomm mpiexec`` on real jobs. Other hosts are mocks: their login is a shell on this one."""

import os
import re
import shlex
import subprocess
import sys

import pytest

import ucomm
import ucomm.dropin

LOGIN = """#!/bin/sh
host=$1; shift
exec env -i MOCK_HOST="$host" SITE=theirs LOGNAME=them PATH="$PATH" sh -c "$*"
"""
BOTH_STREAMS = "sh -c 'echo out$UCOMM_RANK; echo err$UCOMM_RANK >&2'"
SLURM = {"SLURM_JOB_NODELIST": "cn[07-08]", "SLURM_TASKS_PER_NODE": "2(x2)"}


@pytest.fixture
def command(start, tmp_path):
    """Run a module's command line in a folder of its own, with mock hosts."""
    (tmp_path / "login").write_text(LOGIN)
    (tmp_path / "login").chmod(0o755)
    mocks = {"UCOMM_SSH": str(tmp_path / "login"), "UCOMM_INTERFACE": "lo"}

    def command(line, env=(), **options):
        return start("-m", *shlex.split(line), cwd=tmp_path, env=mocks | dict(env), **options)

    return command


@pytest.fixture
def mpiexec(command):
    return lambda line, **options: command(f"ucomm mpiexec {line}", **options)


def lines(text):
    return sorted(text.splitlines())


@pytest.mark.lengthy
def test_it_runs_one_mpi4py_job_on_a_slurm_allocation(mpiexec):
    code = (
        "import os; from mpi4py import MPI; "
        "hosts = MPI.COMM_WORLD.gather(os.environ['MOCK_HOST']); hosts and print(*hosts)"
    )
    job = mpiexec(f'--map-by node {sys.executable} -c "{code}"', env=SLURM)
    assert job.succeed() == "cn07 cn08 cn07 cn08\n"


def test_ucomm_run_uses_the_allocation_only_without_a_number_of_ranks(command):
    show = "sh -c 'echo ${MOCK_HOST:-here}'"
    assert lines(command(f"ucomm.run {show}", env=SLURM).succeed()) == ["cn07"] * 2 + ["cn08"] * 2
    assert command(f"ucomm.run -n 1 {show}", env=SLURM).succeed() == "here\n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "1 2 theirs"),
        ("-genvall", "1 2 ours"),
        ("-genvnone", "theirs"),
        ("-envlist MY_B,SITE", "2 ours"),
        ("-genvnone -x 'MY_*'", "1 2 theirs"),
        ("-genv MY_A=x -env MY_B 'y=$z' --mca mca_base_env_list 'SITE;C=3'", "x y=$z ours 3"),
    ],
)
def test_other_hosts_get_the_variables_that_the_options_pass(mpiexec, options, expected):
    env = {"MY_A": "1", "MY_B": "2", "SITE": "ours"}
    job = mpiexec(f"-host mock {options} sh -c 'echo $MY_A $MY_B $SITE $C'", env=env)
    assert job.succeed() == f"{expected}\n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-l", r"\[0\] err0\n\[0\] out0"),
        ("--tag-output", r"\[1,0\]<stderr>: err0\n\[1,0\]<stdout>: out0"),
        ("--output rank,time", r"\[\w{3} \w{3} [ \d:]+\]\[0\]<stderr>: err0\n.*<stdout>: out0"),
        ("-host mock -prepend-pattern '%h/%r%% '", r"mock/0% err0\nmock/0% out0"),
    ],
)
def test_lines_start_with_what_was_asked_for(mpiexec, options, expected):
    job = mpiexec(f"-n 1 {options} {BOTH_STREAMS}", stderr=subprocess.STDOUT)
    assert re.fullmatch(expected, "\n".join(sorted(lines(job.succeed()), key=lambda x: x[-4:])))


def test_output_goes_to_files_or_to_one_stream(mpiexec, tmp_path):
    def written(pattern):
        return [path.read_text() for path in sorted(tmp_path.glob(pattern))]

    assert mpiexec(f"-n 2 -outfile-pattern o.%r -errfile-pattern e {BOTH_STREAMS}").succeed() == ""
    assert (written("o.*"), lines(*written("e"))) == (["out0\n", "out1\n"], ["err0", "err1"])
    assert mpiexec(f"-n 2 --output-filename logs/run {BOTH_STREAMS}").succeed() == ""
    assert written("logs/run.*.1.*") == ["err1\n", "out1\n"]
    assert mpiexec(f"-n 1 --output dir=d:copy,merge {BOTH_STREAMS}").succeed() == "out0\nerr0\n"
    assert written("d/*/rank.0/*") == ["out0\nerr0\n"]


def test_a_failure_is_explained_though_errors_go_to_a_file(mpiexec):
    job = mpiexec(f"-n 1 -errfile-pattern e -print-all-exitcodes {sys.executable} -c 1/0").finish()
    assert job.returncode == 1 and job.out.endswith("] 256\n")
    assert job.err.startswith("mpiexec: rank 0 exited with status 1: ZeroDivisionError")


@pytest.mark.lengthy
def test_a_time_limit_ends_the_job_on_every_host(mpiexec):
    jobs = [
        mpiexec("--timeout 1 -host mock,localhost sleep 600"),
        mpiexec("-n 2 sleep 600", env={"MPIEXEC_TIMEOUT": "1"}),
    ]
    assert mpiexec("--timeout 600 -n 1 echo done").succeed() == "done\n"
    for job in jobs:
        assert job.finish().returncode == 124
        assert job.err == "mpiexec: the job has reached its time limit of 1 s\n"


def test_input_can_be_withheld(mpiexec):
    assert mpiexec("-n 1 cat").finish(b"typed").out == "typed"
    assert mpiexec("-n 1 --stdin none cat").finish(b"typed").out == ""


def test_the_map_and_the_bindings_are_shown(mpiexec):
    options = "-host mock --display-map --display-allocation --report-bindings --bind-to hwthread"
    job = mpiexec(f"{options} grep Cpus_allowed_list /proc/self/status").finish()
    cpu = min(os.sched_getaffinity(0))
    assert job.out == f"mock: slots=1\nrank 0: host mock\nCpus_allowed_list:\t{cpu}\n"
    assert job.err.endswith(f"local rank 0 bound to CPUs {cpu}\n")


def test_a_refused_option_starts_nothing(mpiexec):
    for options, text in {
        "--stdin all": "'all' in --stdin",
        "--output xml": "'xml' in --output",
        "-prepend-pattern %t": "%t",
        "-outfile-pattern /dev/null/x": "cannot write output to '/dev/null/x'",
        "--output file=a,dir=b": "two destinations",
        "--with-ft never": "'never' in --with-ft",
        "--timeout soon": "whole seconds",
        "--bind-to user:0": "'user' in --bind-to",
        "-host mock -launcher slurm": "-launcher slurm",
    }.items():
        job = mpiexec(f"{options} echo started").finish()
        assert (job.returncode, job.out) == (2, "") and text in job.err


def test_the_versions_name_ucomm_first_and_then_whose_options_it_takes(mpiexec):
    version = re.escape(ucomm.__version__)
    assert re.match(
        rf"mpiexec \(ucomm\) {version}.*Open MPI.*MPICH", mpiexec("--version").succeed()
    )
    code = "from mpi4py import MPI; print(MPI.Get_library_version())"
    assert re.match(
        f"ucomm {version}.*MPICH", mpiexec(f"-n 1 {sys.executable} -c '{code}'").succeed()
    )


def test_with_ft_off_ends_the_job_at_the_first_failure(mpiexec):
    job = mpiexec("--with-ft off -n 1 sh -c 'exit 3' : -n 1 sh -c 'sleep 9; echo on'").finish()
    assert (job.returncode, job.out) == (3, "")


def test_genvall_leaves_a_login_its_own_account(mpiexec):
    job = mpiexec("-genvall -host mock printenv LOGNAME", env={"LOGNAME": "us"})
    assert job.succeed() == "them\n"


def test_several_ranks_of_a_program_that_links_an_mpi_library_are_refused(command, tmp_path):
    (tmp_path / "mpi.c").write_text("int MPI_Init(void) { return 0; }")
    (tmp_path / "main.c").write_text("int MPI_Init(void); int main(void) { return MPI_Init(); }")
    for line in "-shared -fPIC mpi.c -o libmpi.so", "main.c -L. -lmpi -Wl,-rpath,$ORIGIN -o solver":
        subprocess.run(["cc", *line.split()], cwd=tmp_path, check=True, timeout=60)
    for launcher in "ucomm mpiexec", "ucomm.run":
        job = command(f"{launcher} -n 2 ./solver").finish()
        assert job.returncode == 2 and "solver is compiled against an MPI library" in job.err
        command(f"{launcher} -n 1 ./solver").succeed()
        command(f"{launcher} -n 2 ./solver", env={"UCOMM_ALLOW_MPI_IN": "solver"}).succeed()


def test_a_command_that_would_lose_the_import_hook_is_refused(command):
    for line, text in {
        "ucomm mpiexec -n 2 {} -I x.py": "with -I.* -x PYTHONPATH=",
        "ucomm mpiexec -n 2 env A=1 {} -W ignore -uS x.py": "with -S",
        "ucomm mpiexec -n 2 env -u A PYTHONPATH=src {} x.py": "env PYTHONPATH=src.* -x PYTHONPATH=",
        "ucomm.run --mpi4py -n 2 {} -E x.py": "with -E.* --env PYTHONPATH=",
    }.items():
        job = command(line.format(sys.executable)).finish()
        assert job.returncode == 2 and re.search(text, job.err)
    kept = f"env PYTHONPATH={ucomm.dropin.variables()['PYTHONPATH']}:src {sys.executable}"
    job = command(f"ucomm mpiexec -n 1 {kept} -Wignore::ImportWarning -c 'print(1)' -I")
    assert job.succeed() == "1\n"
