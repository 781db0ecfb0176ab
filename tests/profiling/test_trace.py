"""The timeline of --trace, and NVTX's ranges."""

import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.clusters import LAUNCHER, Cluster
from support.compiler import CC
from support.profiles import calls, events, report_of
from support.short_jobs import JOIN

from ucomm.profiling.report.clocks import ClockOffsets, ClockSample
from ucomm.profiling.report.timeline import open_trace

ODD = '"}],\\ \n\0</script> é \U0001f600 %s {0}'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.json"


def test_calls_and_requests_appear_on_their_threads_and_text_stays_text(launch, path):
    code = f"""
import threading
text = {ODD!a}
comm.allreduce(np.ones(4))
if rank == 0:
    sender = threading.Thread(target=comm.send, args=(b"abc", 1, text), name=text + "\\udcff")
    sender.start(), sender.join()
    try:
        comm.recv(1, 7, timeout=0.01)
    except TimeoutError:
        pass
else:
    request = comm.irecv(tag=text)
    while not request.test():
        pass
comm.barrier()
"""
    path.write_text("[\n{an older trace" + " " * 100_000)
    report = report_of(launch(2, JOIN + code, "--trace", path, env={"UCOMM_HOST": ODD[:6]}))
    assert report == f"ucomm: wrote 9 events to {str(path)!r}, for ui.perfetto.dev\n"
    reductions = events(path, name="allreduce", bytes=32, comm="world", collective=0)
    assert [(each["rank"], each["algorithm"]) for each in reductions] == [
        (0, "shm_direct"),
        (1, "shm_direct"),
    ]
    (send,) = events(path, name="send", rank=0, peer=1, tag=ODD, bytes=3)
    assert events(path, "M", tid=send["tid"])[0]["name"] == ODD + "\\udcff"
    assert events(path, "M", name=f"rank 1 on {ODD[:6]}", rank=1)
    assert events(path, name="recv", tag=7, error="TimeoutError", tid=reductions[0]["tid"])
    (begin,), (end,) = events(path, "b", name="irecv", peer=0, tag=ODD), events(path, "e")
    assert begin["id2"] == end["id2"] and send["ts"] < end["ts"]
    for first, second in itertools.pairwise(events(path, rank=1)):
        assert first["end"] <= second["ts"] + 0.002


@pytest.mark.lengthy
def test_hosts_with_different_clocks_share_one_timeline():
    code = """
        comm = join()
        for _ in range(20):
            comm.barrier()
        say(time.monotonic() - time.time())
    """
    with tempfile.TemporaryDirectory() as folder, Cluster(2, Path(folder)) as cluster:
        ssh = cluster.stand_in_for_ssh()
        ssh.write_text(ssh.read_text().replace(" env -i", " unshare -T --monotonic=5000 env -i"))
        flags = "--ssh", ssh, "--hosts", "host0,host1", "--stats", "--trace", "out.json"
        job = cluster.start(0, *LAUNCHER, *flags, cluster.script(code))
        report = report_of(job)
        barriers = [events(Path(folder, "out.json"), rank=rank) for rank in (0, 1)]
    early, late = sorted(map(float, job.out.split()))
    assert 4999 < late - early < 5001
    assert calls(report)["barrier"][1] == "40"
    number, unit = re.search(r"aligned to within (\S+) (us|ms)", report).groups()
    error = float(number) * (1000 if unit == "ms" else 1)
    for first, second in zip(*barriers, strict=True):  # nobody leaves before the other has come
        assert max(first["ts"], second["ts"]) <= min(first["end"], second["end"]) + error


def test_an_exact_reading_gives_way_to_a_later_one_as_clocks_drift():
    clocks = ClockOffsets()
    assert clocks.offset(ClockSample("other", 500, 10_000, 0)) == 500
    assert clocks.offset(ClockSample("other", 900, 30_000, 10**8)) == 500
    assert clocks.offset(ClockSample("other", 700, 30_000, 10**10)) == 700


def test_events_beyond_the_limit_are_only_counted(launch, path):
    code = JOIN + "for _ in range(50_000): comm.barrier()"
    job = launch(1, code, "--stats", "--trace", path, env={"UCOMM_TRACE_LIMIT": "20000"})
    report = report_of(job)
    assert calls(report)["barrier"][1] == "50,000"
    assert "30,000 later events are left out" in report
    assert [event["collective"] for event in events(path)] == list(range(20_000))


def test_a_full_disk_costs_only_the_trace(launch):
    job = launch(1, JOIN + "print(comm.allreduce(2))", "--trace", "/dev/full")
    assert "is cut short: No space left on device" in report_of(job)
    assert job.out == "2\n"


def test_a_running_jobs_trace_is_left_alone(path):
    (first, _), (second, other) = open_trace(str(path)), open_trace(str(path))
    os.close(first), os.close(second)
    assert other == str(path.with_name(f"out.{os.getpid()}.json"))


@pytest.mark.parametrize(
    ("flags", "env", "complaint"),
    [
        (["--trace", "solver"], {}, "holds something other than a trace"),
        (["--trace", "train.py"], {}, "--trace needs a file to write"),
        (["--trace", "absent/out.json"], {}, "No such file or directory"),
        ([], {"UCOMM_STATS": "yes"}, "UCOMM_STATS is 'yes', but must be 1 or 0"),
        (["--stats"], {"UCOMM_TRACE_LIMIT": "1e6"}, "must be a whole number from 1"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(launch, tmp_path, flags, env, complaint):
    (tmp_path / "solver").write_text("#!/bin/sh\n")
    job = launch(1, "print('ran')", *flags, env=env, cwd=tmp_path).finish()
    assert (job.returncode, job.out) == (2, "") and complaint in job.err
    assert (tmp_path / "solver").read_text() == "#!/bin/sh\n"


def test_a_tool_receives_nvtx_ranges(python, tmp_path):
    source, tool = Path(__file__).with_name("nvtx_tool.c"), tmp_path / "tool.so"
    subprocess.run([*CC, "-shared", "-fPIC", source, "-o", tool], check=True, timeout=60)
    code = """
from ucomm import MPI
comm.allreduce(1)
MPI.COMM_WORLD.Barrier()
try:
    comm.send(1, 5)
except ValueError:
    pass
"""
    env = {"NVTX_INJECTION64_PATH": str(tool)}
    unasked, asked = (
        python(JOIN + code, env=env),
        python(JOIN + code, env=env | {"UCOMM_NVTX": "1"}),
    )
    assert asked.succeed() == "ucomm:allreduce[] ucomm:Barrier[] ucomm:send[] "
    assert unasked.succeed() == ""


def test_nvtx_without_its_package_is_a_warning(python):
    code = f"import sys\nsys.modules['nvtx'] = None\n{JOIN}comm.barrier()"
    assert "pip install nvtx" in report_of(python(code, env={"UCOMM_NVTX": "1"}))
