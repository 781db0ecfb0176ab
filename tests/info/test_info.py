"""``ucomm info``."""

import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from support.device_process import device_environment
from support.jobs import clean_environment
from support.networks import require_namespaces

import ucomm
from ucomm.__main__ import main
from ucomm.info import limits, links
from ucomm.info.ucx import Ucx


def test_the_command_shows_the_ucx_that_ranks_load_and_hides_the_token(python):
    command = [Path(sys.executable).with_name("ucomm"), "info"]
    environment = clean_environment(UCOMM_TOKEN="hunter2", UCX_NET_DEVICES="lo")
    text = subprocess.check_output(command, env=environment, text=True, timeout=60)

    # Not this process, into which a plugin or an earlier test may have loaded an MPI's own UCX
    rank = python("import ucomm; ucomm.world(); print(open('/proc/self/maps').read())")
    assert re.search(r"Library +(.*)", text)[1] in rank.succeed()
    for line in rf"ucomm +{ucomm.__version__},", r"Version +1\.\d+", r"tcp +lo$", r"sysv +memory":
        assert re.search(rf"^  {line}", text, re.MULTILINE), text
    assert re.search(r"Device arrays +(yes|no: \w+)", text)
    assert "hunter2" not in text and re.search(r"UCOMM_TOKEN +\(hidden\)", text)


@pytest.mark.parametrize(
    ("transports", "memory"),
    [
        ("sm,self", ("There is no shared memory", "ulimit -f")),
        ("self", ("UCX_TLS=self rules out shared memory", "Unset UCX_TLS")),
    ],
)
def test_real_limits_come_with_their_remedies(start, transports, memory):
    require_namespaces()
    script = 'echo 0 >/proc/sys/kernel/shmmni && ulimit -f 1000 && "$@"'
    process = start(
        *("-m", "ucomm", "info"),
        before=["unshare", "--map-root-user", "--ipc", "sh", "-c", script, "sh"],
        env={"UCX_TLS": transports},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200)),
    )
    text = " ".join(process.finish().out.split())
    assert process.returncode == 0, process.err
    for harm, remedy in [
        memory,
        ("only 200 files", "ulimit -Hn"),
        ("no network transport", "correct UCX_TLS"),
    ]:
        assert re.search(f"{harm}((?! - ).)* Remedy: ((?! - ).)*{remedy}", text), text


def test_limits_of_hardware_that_is_not_here(monkeypatch):
    devices = {"/sys/class/infiniband/*": ["/mlx5_0"], "/dev/nvidia[0-9]*": ["/dev/nvidia0"]}
    monkeypatch.setattr(limits.glob, "glob", devices.get)
    monkeypatch.setattr(limits.cpu_binding, "read_quota", lambda: "50000 100000")
    monkeypatch.setattr(limits.resource, "getrlimit", lambda _: (65536, 65536))
    plain = {"tcp": ["lo"], "sysv": ["memory"]}

    def found(transports, cuda_problem):
        return str(limits.find(Ucx("1.19", "/nowhere/libucp.so", plain | transports), cuda_problem))

    text = found({}, "pip install this")
    for words in "(mlx5_0)", "UCOMM_UCX_DIR", "only 64 KiB", "pip install this", "quota is 0.5":
        assert words in text
    text = found({"rc_mlx5": ["mlx5_0:1"]}, None)
    assert "UCOMM_UCX_DIR" not in text and "staged through host memory" in text
    assert "staged" not in found({"cuda_copy": ["cuda"]}, None)


@pytest.mark.gpu
def test_gpus_are_listed(start):
    process = start("-m", "ucomm", "info", env=device_environment()).finish()
    assert process.returncode == 0, process.err
    for line in r"Device arrays +yes", r"Driver +for CUDA 1\d\.\d", r"GPU 0 +\w":
        assert re.search(line, process.out), process.out


def test_a_ucx_that_cannot_be_loaded_is_reported_with_the_rest(start, tmp_path):
    process = start("-m", "ucomm", "info", env={"UCOMM_UCX_DIR": str(tmp_path)}).finish()
    assert (process.returncode, process.err) == (1, "")
    assert "No job can start" in process.out and "Python" in process.out


@pytest.mark.parametrize(("size", "transport"), [(3, "shm"), (2, "tcp")])
def test_links_show_each_pairs_transport_and_speed(start, size, transport):
    env = {"UCX_TLS": "tcp,self"} if transport == "tcp" else {}
    text = start("-m", "ucomm.run", "-n", size, "-m", "ucomm", "info", "--links", env=env).succeed()
    rows = re.findall(r"^(\d - \d) +\S+ +(\w+) +([\d,.]+) us +([\d,.]+) MB/s$", text, re.MULTILINE)
    pairs = ["0 - 1", "0 - 2", "1 - 2"][: size * (size - 1) // 2]
    assert [row[:2] for row in rows] == [(pair, transport) for pair in pairs], text
    assert all(float(figure.replace(",", "")) > 0 for row in rows for figure in row[2:])


def test_a_large_job_measures_a_ring():
    assert links._pairs(9) == [*zip(range(8), range(1, 9), strict=True), (8, 0)]


def test_misuse_says_what_to_type(capsys):
    assert main(["info", "--links"]) == 1
    assert "ucomm.run -n 4 -m ucomm info --links" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main([])
