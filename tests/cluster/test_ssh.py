"""Jobs that are started from host 0, through OpenSSH's server on hosts 1 and 2."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.clusters import LAUNCHER, RING, RING_ON_TWO_HOSTS, interactive_shell, lines, wait_until
from support.device_process import device_environment

import ucomm

pytestmark = pytest.mark.cluster

SLEEP = "say('up'); time.sleep(600)"


@pytest.fixture(scope="module")
def ssh(real_cluster):
    return real_cluster.serve_ssh(1, 2)


@pytest.fixture
def launch(real_cluster, ssh):
    def launch(code, *flags, hosts="host1,host2", arguments=(), env=(), **options):
        command = [*LAUNCHER, "--hosts", hosts, *flags, real_cluster.script(code), *arguments]
        return real_cluster.start(0, *command, env={"UCOMM_SSH": ssh} | dict(env), **options)

    yield launch
    wait_until(lambda: not real_cluster.pythons(), "the job's processes to end")


def last_line(job, status=1):
    assert job.finish().returncode == status, job.err
    return job.err.splitlines()[-1]


def test_a_hostfile_makes_one_job_with_tcp_between_its_hosts(real_cluster, ssh):
    hostfile = real_cluster.folder / "hostfile"
    hostfile.write_bytes(b"\xef\xbb\xbf# mine\r\nhost1 slots=2\r\n\r\n192.0.2.3\r\n192.0.2.3\r\n")
    before = real_cluster.received(2, "eth0")
    command = [*LAUNCHER, "--ssh", ssh, "--hostfile", hostfile, real_cluster.script(RING)]
    assert lines(real_cluster.start(0, *command).succeed()) == RING_ON_TWO_HOSTS
    assert real_cluster.received(2, "eth0") - before > 1_000_000


def test_the_launchers_own_host_needs_no_login(launch):
    job = launch(RING, hosts="localhost,host2,host0")
    assert lines(job.succeed()) == ["0 host0 0 6 tcp", "1 host2 0 6 tcp", "2 host0 1 6 shm"]


def test_the_directory_arguments_and_chosen_variables_arrive_as_they_are(launch, real_cluster):
    odd = 'it\'s "$HOME" `id` \\ ; * \n é \udcff'
    code = """
        names = "GIVEN", "KEPT", "UCX_LOG_LEVEL", "PYTHONPATH", "LEFT_BEHIND"
        say(ascii([os.getcwd(), sys.executable, sys.argv[1:], [os.environ.get(n) for n in names]]))
    """
    env = {"KEPT": odd, "UCX_LOG_LEVEL": "warn", "PYTHONPATH": "/a b/'c", "LEFT_BEHIND": "1"}
    job = launch(code, "--env", f"GIVEN={odd}", "--env", "KEPT", arguments=[odd, ""], env=env)
    values = [odd, odd, "warn", "/a b/'c", None]
    expected = ascii([str(real_cluster.folder), sys.executable, [odd, ""], values])
    assert job.succeed() == f"{expected}\n" * 2


def test_the_token_is_on_no_command_line(launch, real_cluster):
    job = launch("say(os.environ['UCOMM_TOKEN']); sys.stdin.read(); join().barrier()")
    token, again = job.read_until(b"\n", 2).decode().split()
    commands = [line for host in range(3) for line in real_cluster.processes_on(host).values()]
    assert token == again and len(token) == 32
    assert sum("bootstrap.launcher.proxy" in line for line in commands) >= 4
    assert not any(token in line for line in commands)
    job.succeed()


def test_input_reaches_rank_0_and_output_comes_back_unchanged(launch):
    data = os.urandom(3_000_000)
    job = launch("sys.stdout.buffer.write(sys.stdin.buffer.read())").finish(data)
    assert (job.returncode, job.err) == (0, "")
    assert job.out.encode("latin-1") == data


def test_lines_stay_whole_and_a_failure_names_its_rank_and_host(launch):
    code = """
        comm = join()
        for line in range(300):
            for piece in (f"{comm.rank} ", "x" * 500, f" {line}\\n"):
                os.write(1, piece.encode())
        comm.barrier()
        if comm.rank == 2:
            raise ValueError("boom")
        comm.barrier()
    """
    job = launch(code, "--label", hosts="host1:2,host2")
    assert last_line(job).startswith(
        "ucomm.run: rank 2 on host host2 exited with status 1: ValueError: boom"
    )
    expected = [f"[{rank}] {rank} {'x' * 500} {line}" for rank in range(3) for line in range(300)]
    assert lines(job.out) == sorted(expected)


def test_a_failure_ends_other_hosts_ranks_and_daemons_though_nobody_reads(launch, real_cluster):
    code = """
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"],
                         start_new_session=True)
        join().barrier()
        if host == "host2":
            time.sleep(0.5)
            sys.exit(7)
        open("flooding", "w").close()
        while True:
            say("x" * 1000)
    """
    job = launch(code)
    wait_until((real_cluster.folder / "flooding").exists, "the flood")
    wait_until(lambda: not real_cluster.processes_on(1, "sleep(999)"), "the daemon's end")
    assert not real_cluster.processes_on(1, "script")
    assert last_line(job, 7) == "ucomm.run: rank 1 on host host2 exited with status 7"


def test_ctrl_c_reaches_every_rank_once_and_stragglers_are_killed(launch):
    code = """
        try:
            say("up")
            time.sleep(60)
        except KeyboardInterrupt:
            time.sleep(0.2)
            say("cleaned", host)
            time.sleep(60 * (host == "host2"))
    """
    job = launch(code, "--grace", "2", start_new_session=True)
    job.read_until(b"up\n", 2)
    os.killpg(job.pid, signal.SIGINT)
    assert last_line(job, 130) == "ucomm.run: job ended by SIGINT"
    assert lines(job.out) == ["cleaned host1", "cleaned host2"]


def test_a_killed_launcher_leaves_nothing_on_any_host(launch, real_cluster):
    job = launch(
        f"subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(999)']); {SLEEP}"
    )
    job.read_until(b"up\n", 2)
    assert real_cluster.processes_on(2, "sleep(999)")
    job.kill()
    wait_until(lambda: not real_cluster.pythons(), "the ranks and their children to end")


def test_at_a_terminal_the_job_is_suspended_and_reads_only_in_the_foreground(
    real_cluster, ssh, state
):
    script = real_cluster.script("say(os.getpid(), 'asks'); say('got', input().upper())")
    with interactive_shell(real_cluster, {"UCOMM_SSH": ssh}) as type_in:
        rank = type_in(f"{' '.join(LAUNCHER)} --hosts host2 {script}\n", " asks").split()[-2]
        type_in("\x1a", "Stopped")
        wait_until(lambda: state(rank) == "T", "the rank to stop")
        type_in("bg\n", "&")
        wait_until(lambda: state(rank) == "S", "the rank to go on")
        for number in range(20):
            type_in(f"echo =$(({number}))=\n", f"={number}=")
        type_in("fg\n", script.name)
        type_in("ada\n", "got ADA")


@pytest.mark.simulator
def test_each_host_deals_its_own_gpus(launch):
    simulated = {k: v for k, v in device_environment().items() if os.environ.get(k) != v}
    flags = [f"--env={name}={value}" for name, value in simulated.items()]
    code = "say(host, os.environ['UCOMM_RANK'], os.environ['CUDA_VISIBLE_DEVICES'])"
    flags += ["--env=CUDA_VISIBLE_DEVICES=0,1", "--gpus"]
    job = launch(code, *flags, "all", hosts="host1,host2:2")
    assert lines(job.succeed()) == ["host1 0 0,1", "host2 1 0,1", "host2 2 1,0"]
    line = last_line(launch(code, *flags, "2", hosts="host2"))
    assert "host host2: --gpus 2: there is no GPU 2" in line


def test_a_program_for_mpi4py_runs_across_hosts(launch):
    code = "from mpi4py import MPI; say(MPI.__name__, MPI.COMM_WORLD.allgather(host))"
    assert launch(code, "--mpi4py").succeed() == "ucomm.MPI ['host1', 'host2']\n" * 2


def test_a_missing_ssh_is_named(launch):
    line = last_line(launch("", "--ssh", "/no/ssh"))
    assert "cannot run '/no/ssh' to reach host host1" in line


def test_a_closed_pipe_ends_the_job_quietly(launch):
    job = launch("while True: say('more')")
    job.read_until(b"\n")
    job.stdout.close()
    assert job.wait(60) == 141


def test_sigusr1_shows_every_hosts_ranks(launch):
    job = launch(SLEEP)
    job.read_until(b"up\n", 2)
    job.send_signal(signal.SIGUSR1)
    job.read_until(b"running, but not in the job: ranks 0, 1\n", descriptor=job.stderr.fileno())
    job.terminate()
    assert job.finish().returncode == 143


def test_a_rank_that_never_joins_is_named(launch):
    job = launch("if host == 'host1': join()")
    assert "rank 1 has finished without joining" in last_line(job)


def test_a_silent_host_ends_the_job_and_its_own_ranks(launch, real_cluster):
    job = launch(SLEEP, env={"UCOMM_FAILURE_TIMEOUT": "3"})
    job.read_until(b"up\n", 2)
    real_cluster.unplug(2)
    try:
        assert last_line(job).startswith("ucomm.run: host host2: it has stopped answering")
        wait_until(lambda: not real_cluster.pythons(), "the cut-off ranks to end")
    finally:
        real_cluster.plug_in(2)


def test_with_keep_going_the_others_outlive_a_lost_host(launch, real_cluster):
    code = """
        import ucomm
        comm = join()
        say("up")
        try:
            comm.recv(1) if comm.rank == 0 else time.sleep(60)
        except ucomm.RankFailedError:
            say("left:", comm.shrink().size)
    """
    job = launch(code, "--keep-going")
    job.read_until(b"up\n", 2)
    for pid in real_cluster.processes_on(2, "sshd: root"):
        os.kill(pid, signal.SIGKILL)
    assert "rank 1 on host host2 was killed by SIGHUP" in last_line(job, 0)
    assert "lost rank 1 on host host2: the connection has ended" in job.err
    assert job.out == "left: 1\n"


@pytest.mark.parametrize(
    ("host", "texts"),
    [
        ("nowhere", ["cannot log in", "Could not resolve hostname"]),
        ("198.18.0.1", ["cannot log in", "Network is unreachable"]),
        ("host7", ["cannot log in", "No route to host"]),
        ("nobody@host2", ["cannot log in", "Permission denied", "without a prompt"]),
    ],
)
def test_a_host_that_cannot_be_entered_is_named_and_nothing_starts(launch, host, texts):
    job = launch("say('started')", hosts=f"host1,{host}")
    line = last_line(job)
    assert line.startswith(f"ucomm.run: host {host}: ") and all(text in line for text in texts)
    assert job.out == ""


def test_a_missing_interpreter_is_named(launch):
    line = last_line(launch("", "--python", "/no/python", hosts="host0,host2"))
    assert line.startswith("ucomm.run: host host2: cannot run Python at /no/python")


def test_an_interpreter_without_ucomm_is_named(launch, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    line = last_line(launch("", "--python", tmp_path / "bin/python", hosts="host2"))
    assert f"host host2: the Python at {tmp_path}/bin/python lacks ucomm" in line


def test_another_interpreter_runs_the_ranks_only_if_its_version_is_the_same(launch, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    [packages] = tmp_path.glob("lib/*/site-packages")
    shutil.copytree(Path(ucomm.__file__).parent, packages / "ucomm", ignore=lambda *_: ["cuda"])
    python = tmp_path / "bin/python"
    assert launch("say(sys.executable)", "--python", python).succeed() == f"{python}\n" * 2
    version = packages / "ucomm/_util/version.py"
    version.write_text(version.read_text().replace(ucomm.__version__, "0.0.1.dev1"))
    line = last_line(launch("", "--python", python, hosts="host0,host2"))
    assert f"host host2: the Python at {python} has ucomm 0.0.1.dev1, but the launcher" in line


def test_a_directory_that_a_host_lacks_is_named(real_cluster, ssh):
    script = f"mkdir /run/own; cd /run/own; exec {' '.join(LAUNCHER)} --hosts host2 -c pass"
    job = real_cluster.start(0, "sh", "-ec", script, env={"UCOMM_SSH": ssh})
    assert "host host2: cannot enter directory '/run/own'" in last_line(job)


def test_a_store_that_a_host_cannot_reach_is_named(launch):
    line = last_line(launch("", "--store", "203.0.113.1:0", hosts="host2"))
    assert "host host2: cannot reach the job's store at 203.0.113.1:" in line
