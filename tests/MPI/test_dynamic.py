"""Several jobs together: Spawn, ports, Join and published names."""

import os
import signal
import socket
import textwrap

import pytest
from support.networks import Network, await_pause

PRELUDE = """\
import contextlib, os, signal, socket, sys, threading, time
import numpy as np
from ucomm import MPI
# One write for each line, since a parent shares its output with the jobs that it spawns.
sys.stdout.reconfigure(line_buffering=True, write_through=False)
world, alone, parent = MPI.COMM_WORLD, MPI.COMM_SELF, MPI.Comm.Get_parent()
def spawn(role, count=1, comm=alone, **hints):
    return comm.Spawn(sys.executable, [__file__, role], count, MPI.Info.Create(hints))
role = sys.argv[1] if sys.argv[1:] else "first"
@contextlib.contextmanager
def fails(code, text):
    try:
        yield
    except MPI.Exception as error:
        assert error.Get_error_class() == code and text in str(error), (int(error), str(error))
    else:
        raise AssertionError("no error")
"""


@pytest.fixture
def program(start, tmp_path):
    """Start some code, alone or under the launcher. It may spawn itself in another role."""

    def program(code, *arguments, ranks=0, env=()):
        script = tmp_path / "program.py"
        if not script.exists():
            script.write_text(PRELUDE + textwrap.dedent(code))
        launcher = ["-m", "ucomm.run", "-n", ranks] if ranks else []
        env = {"UCOMM_NAMES_DIR": str(tmp_path), "PYTHONUNBUFFERED": "1", **dict(env)}
        return start(*launcher, script, *arguments, env=env)

    return program


@pytest.mark.lengthy
def test_three_generations_and_a_stranger_become_one_communicator(program):
    code = """
        if role == "cousin":  # who has met nobody but rank 0 of the first job
            bridge = parent.Merge(True)
            everyone = alone.Create_intercomm(0, bridge, 0, 5).Merge(True)
        else:
            family = parent.Merge(True) if parent else world
            if role == "first":
                family = spawn("child", 1, world).Merge(False)
            if role != "grandchild":
                family = family.Spawn(sys.executable, [__file__, "grandchild"], root=2).Merge()
            bridge = spawn("cousin").Merge(False) if family.rank == 0 else MPI.COMM_NULL
            everyone = family.Create_intercomm(0, bridge, 1, 5).Merge(False)
        comms = [everyone.Dup(), everyone.Split(0, -everyone.rank), world.Dup(), alone.Dup()]
        for number, comm in enumerate(comms):  # whose contexts must all differ
            comm.send(number, (comm.rank + 1) % comm.size)
        assert [comm.recv() for comm in reversed(comms)] == [3, 2, 1, 0]
        total = np.ones(300_000)
        everyone.Allreduce(MPI.IN_PLACE, total)
        assert (total == 5).all() and everyone.Split_type(MPI.COMM_TYPE_SHARED).size == 5
        window = MPI.Win.Allocate(8, 8, comm=everyone)
        window.Fence()
        window.Put(np.array([everyone.rank]), (everyone.rank + 1) % 5)
        window.Fence()
        assert np.frombuffer(window.tomemory(), int)[0] == (everyone.rank - 1) % 5
        roles = everyone.gather(role, root=4)
        if roles:
            print(*roles)
    """
    assert program(code, ranks=2).succeed() == "first first child grandchild cousin\n"


@pytest.mark.lengthy
def test_spawning_again_and_again_leaves_nothing_behind(program):
    code = """
        if parent:
            parent.send(os.getppid(), 0)
            parent.Disconnect()
            sys.exit()
        def holdings():
            with open("/proc/self/maps") as maps:
                segments = sum("SYSV" in line or "/dev/shm" in line for line in maps)
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), segments
        def cycle():
            child = spawn("child")
            supervisor = child.recv()
            child.Disconnect()
            while os.path.exists(f"/proc/{supervisor}"):  # which takes no call of ours
                time.sleep(0.01)
        cycle()
        before = holdings()
        for _ in range(2):
            cycle()
        while any(now > then for now, then in zip(holdings(), before)):
            time.sleep(0.01)
    """
    program(code).succeed()


def test_spawn_passes_on_its_hints_and_says_why_it_fails(program, tmp_path):
    code = """
        if parent:
            facts = world.Get_attr(MPI.APPNUM), os.getcwd(), os.environ.get("A"), sys.argv[1:]
            parent.gather(facts, 0)
            sys.exit(print("a child speaks") if world.rank else 0)
        codes, here = [], os.path.dirname(__file__)
        with fails(MPI.ERR_SPAWN, "there is no program 'absent'"):
            world.Spawn("absent", maxprocs=2, errcodes=codes)
        assert codes == [MPI.ERR_SPAWN] * 2
        with fails(MPI.ERR_SPAWN, "exited with status 0 before all its processes had initialized"):
            world.Spawn("true")
        with fails(MPI.ERR_ARG, "maxprocs is 0"):
            world.Spawn("true", maxprocs=0)
        with fails(MPI.ERR_SPAWN, "the host 'elsewhere.invalid'"):
            spawn("child", comm=world, host="elsewhere.invalid")
        with fails(MPI.ERR_ROOT, "root is 2"):
            world.Spawn("true", root=2)
        children = world.Spawn_multiple(
            [sys.executable, "timeout"],
            [[__file__, "$A *"], ["60", sys.executable, __file__]],
            info=[MPI.Info.Create({"wdir": here, "env": "A=b=c"}), MPI.INFO_NULL],
            errcodes=codes,
        )
        assert codes == [[0], [0]]
        facts = children.gather(None, MPI.PROC_NULL if world.rank else MPI.ROOT)
        assert world.rank or facts == [(0, here, "b=c", ["$A *"]), (1, os.getcwd(), None, [])]
    """
    assert program(code, ranks=2).succeed() == "a child speaks\n"


@pytest.mark.lengthy
@pytest.mark.parametrize(("keep_going", "status"), [("false", 137), ("true", 0)])
def test_a_dead_child_is_an_error_and_decides_the_exit_status(program, keep_going, status):
    code = f"""
        if parent:
            if os.fork() == 0:  # which must not keep its parent alive in our eyes
                time.sleep(50)
            os.kill(os.getpid(), signal.SIGKILL)
        child = spawn("child", ucomm_keep_going={keep_going!r})
        for call in child.recv, child.Barrier:
            with fails(MPI.ERR_PROC_FAILED, "has failed"):
                call()
        child.Disconnect()
        print("went on")
    """
    job = program(code).finish()
    assert (job.returncode, job.out) == (status, "went on\n")
    assert "ucomm: in the spawned job of" in job.err and "killed by SIGKILL" in job.err


def test_the_survivors_of_several_jobs_agree_and_go_on(program):
    code = """
        children = parent or spawn("child", 2, ucomm_keep_going="true")
        everyone = children.Merge(not parent)
        assert children.Agree(6 if parent else 3) == (3 if parent else 6)
        if everyone.rank == 0:  # whose list would have counted
            os._exit(1)
        with fails(MPI.ERR_PROC_FAILED, "rank 0 failed"):
            everyone.Agree(1)
        survivors = everyone.Shrink()
        assert survivors.allgather(role) == ["child", "first"] and survivors.Agree(5) == 5
        print("agreed")
    """
    job = program(code).finish()
    assert (job.returncode, job.out) == (0, "agreed\nagreed\n"), job.err


def test_children_outlive_the_thread_that_spawned_them_but_not_its_process(
    program, eventually, state
):
    code = """
        if parent:
            parent.send(parent.recv(), 0)
            print(os.getpid(), "ready")
            time.sleep(60)
        made = []
        thread = threading.Thread(target=lambda: made.append(spawn("child")))
        thread.start(), thread.join()
        time.sleep(0.2)
        assert made[0].sendrecv(7, 0) == 7
        time.sleep(60)
    """
    job = program(code)
    child = job.read_until(b"ready\n").split()[0]
    job.send_signal(signal.SIGKILL)
    eventually(lambda: state(child) is None)


@pytest.mark.slow
def test_waiting_for_another_job_is_no_deadlock_but_one_within_a_job_is_still_found(program):
    code = """
        import ucomm
        if parent:
            time.sleep(2)
            sys.exit(parent.send("late", 0))
        child = spawn("child", comm=world)
        if world.rank == 0:
            world.send(child.recv(), 1)
        else:
            print(world.recv(source=0))
        try:
            world.recv(source=1 - world.rank)
        except ucomm.DeadlockError:
            print("found")
    """
    assert program(code, ranks=2).succeed() == "late\nfound\nfound\n"


def test_a_server_serves_independent_jobs_in_turn_and_only_those_with_its_name(program):
    code = """
        if role == "server":
            port = MPI.Open_port() if world.rank == 0 else None
            if port:
                MPI.Publish_name("sums", port)
                with fails(MPI.ERR_SERVICE, "already"):
                    MPI.Publish_name("sums", port)
                print(port)
            with fails(MPI.ERR_PORT, "nobody has connected in time"):
                world.Accept(port, MPI.Info.Create({"timeout": "0"}))
            for _ in range(2):
                client = world.Accept(port)
                client.allreduce(world.rank + 1)
                client.Disconnect()
            sys.exit()
        port = MPI.Lookup_name("sums")
        with fails(MPI.ERR_PORT, "refused the token"):
            alone.Connect(port[:-4] + "evil")
        with fails(MPI.ERR_PORT, "not the name of a port"):
            alone.Connect("sums")
        server = alone.Connect(port)
        print(server.remote_size, server.allreduce(0))
        server.Disconnect()
        if role == "last":
            input()
            with fails(MPI.ERR_NAME, "nobody has published 'sums'"):
                MPI.Lookup_name("sums")
            with fails(MPI.ERR_PORT, "no port of that name is open"):
                alone.Connect(port)
    """
    server = program(code, "server", ranks=2)
    host, number = server.read_until(b"\n").decode().split("/")[2].split(":")
    assert host == "127.0.0.1"
    with socket.create_connection((host, number)), socket.create_connection((host, number)) as rude:
        rude.sendall(os.urandom(1000))
        assert program(code).succeed() == "2 3\n"  # it ends while the server waits in Accept
        last = program(code, "last")
        server.succeed()
    assert (last.finish(b"\n").out, last.err) == ("2 3\n", "")


def test_names_are_kept_only_in_a_private_folder(program, tmp_path):
    (tmp_path / f"ucomm-names-{os.getuid()}").mkdir()
    (tmp_path / f"ucomm-names-{os.getuid()}").chmod(0o755)
    code = """
        with fails(MPI.ERR_SERVICE, "is not private"):
            MPI.Publish_name("service", MPI.Open_port())
    """
    program(code).succeed()


def test_join_leaves_its_socket_as_it_was_and_refuses_other_talk(program, tmp_path):
    code = """
        import subprocess
        if role != "first":
            line = socket.socket(fileno=int(role))
        else:
            line, theirs = socket.socketpair()
            arguments = [sys.executable, __file__, str(theirs.fileno())]
            subprocess.Popen(arguments, pass_fds=[theirs.fileno()])
        line.settimeout(50)
        other = MPI.Comm.Join(line.fileno())
        line.sendall(b"next")
        assert line.recv(4) == b"next" and other.sendrecv(role, 0) != role
        line, theirs = socket.socketpair()
        theirs.sendall(b"GET / HTTP/1.1")
        with fails(MPI.ERR_OTHER, "not from ucomm"):
            MPI.Comm.Join(line.fileno())
        with fails(MPI.ERR_OTHER, "not a socket"):
            MPI.Comm.Join(1)
    """
    program(code).succeed()


@pytest.mark.libraries  # for the seconds that it waits
def test_jobs_on_other_hosts_need_an_address_and_notice_a_silent_host():
    code = """
        from ucomm import MPI
        world = MPI.COMM_WORLD
        if "HOST" not in os.environ:
            port = MPI.Open_port()
            print(port, flush=True)
            with raises(MPI.Exception, "UCOMM_REACHABLE_AT"):
                world.Accept(port)
            other = world.Accept(port)
        elif not os.environ["HOST"]:
            with raises(MPI.Exception, "UCOMM_REACHABLE_AT"):
                world.Connect(input())
            sys.exit()
        else:
            other = world.Connect(input())
        everyone = other.Merge()
        child = "from ucomm import MPI; MPI.Comm.Get_parent().Merge().allreduce(1)"
        assert everyone.Spawn(sys.executable, ["-c", child]).Merge().allreduce(1) == 3
        assert everyone.Split_type(MPI.COMM_TYPE_SHARED).size == 1
        print("ready", flush=True)
        with raises(ucomm.RankFailedError, "has failed"):
            other.recv()
    """

    def start(host, **settings):
        join = f"os.environ.update({settings!r})\n"
        join += "[os.environ.pop('UCOMM_' + each) for each in ('STORE', 'RANK', 'SIZE', 'TOKEN')]\n"
        return network.start_job([host], code, join=join)[0]

    with Network(2) as network:
        server = start(0, UCOMM_REACHABLE_AT="192.0.2.1")
        closed, client = start(1, HOST=""), start(1, HOST="1", UCOMM_REACHABLE_AT="192.0.2.2")
        port = server.read_until(b"\n")
        assert closed.finish(port).returncode == 0, closed.err
        os.write(client.stdin.fileno(), port)
        await_pause([server, client])
        network.unplug(1)
        for process in server, client:
            assert process.finish().returncode == 0, process.err
