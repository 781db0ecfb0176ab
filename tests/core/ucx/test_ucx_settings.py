"""What UCX is told: the user's settings wherever they are made, and ucomm's where there is none."""

import ctypes
import os

import pytest

from ucomm.core.ucx import config as ucx_config
from ucomm.core.ucx import loader, worker_settings
from ucomm.core.ucx.tls import beside_rings, narrow

SHOW_ROUTES = """
    import ucomm
    comm = ucomm.world()
    comm.barrier()
    own = {os.path.realpath(f"/proc/self/fd/{fd}").rpartition("/")[2]
           for fd in os.listdir("/proc/self/fd")}
    ports = [row for row in map(str.split, open("/proc/net/tcp"))
             if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    print(*[name for name in comm.counters() if name.startswith("endpoints")], len(ports))
    assert os.environ.get("UCX_TLS", "") == subprocess.getoutput("echo $UCX_TLS")
"""


@pytest.mark.parametrize(
    ("given", "one_host", "lacking", "used"),
    [
        (None, False, [], None),
        (None, True, [], "^tcp,ib"),
        ("all", True, ["posix"], "^tcp,ib,posix"),
        (None, True, ["sysv", "posix"], "^ib,sm"),
        ("^cuda", True, [], "^cuda,tcp,ib"),
        ("^cuda", False, ["sysv"], "^cuda,sysv"),
        ("^sysv", True, ["posix"], "^sysv,ib,sm"),
        ("^sm,tcp", True, [], "^sm,tcp"),
        ("tcp,sm,cuda_copy", True, [], "sm,cuda_copy"),
        ("tcp,sm", False, [], "tcp,sm"),
        ("tcp,sm", False, ["sysv"], "tcp,posix"),
        ("tcp,sysv", True, ["sysv"], "tcp"),
        ("tcp,self", True, [], "tcp,self"),
        ("sm,self", False, ["sysv", "posix"], "sm,self"),
    ],
)
def test_transports_are_only_narrowed_and_never_to_nothing(given, one_host, lacking, used):
    assert narrow(given, one_host=one_host, lacking=lacking) == used


@pytest.mark.parametrize(
    ("given", "one_host", "used"),
    [
        (None, False, "^sm"),
        ("all", True, "^sm,tcp,ib"),
        ("^cma,tcp", True, "^cma,tcp,sm,ib"),
        ("sysv", True, "self"),
        ("tcp,sm,cuda_copy", True, "cuda_copy,self"),
        ("self,rc,tcp,posix,cma", False, "self,rc,tcp"),
    ],
)
def test_rings_replace_ucxs_shared_memory(given, one_host, used):
    assert beside_rings(given, one_host=one_host) == used


@pytest.mark.parametrize("transports", ["^cuda", "tcp,sm,self"])
def test_a_job_in_shared_memory_opens_no_port_though_tcp_is_allowed(launch, transports):
    assert launch(2, SHOW_ROUTES, env={"UCX_TLS": transports}).succeed() == "endpoints.shm 0\n" * 2


def test_a_file_counts_for_ranks_and_for_the_loading_of_ucx(launch, tmp_path):
    (tmp_path / "ucx.conf").write_text(
        "UCX_TLS=tcp,self\nUCX_DEBUG_SIGNO=1\nUCX_LOG_LEVEL=error\nUCX_TCP_TX_SEG_SIZE=4k\n"
    )
    code = """
    os.kill(os.getpid(), signal.SIGHUP)  # which UCX has been told to take
    assert comm.sendrecv(bytes(100_000), dest=1 - rank, source=1 - rank) == bytes(100_000)
    """
    job = launch(2, SHOW_ROUTES + code, cwd=tmp_path).finish()
    assert (job.returncode, job.out) == (0, "endpoints.tcp 1\n" * 2), job.err


def test_files_are_read_as_ucx_reads_them(python, tmp_path):
    ask = ctypes.CFUNCTYPE(ctypes.c_char_p)(("ucs_cpu_vendor_name", loader.load()))
    files = {
        "home": "UCX_TLS=posix\nUCX_MAX_RNDV_RAILS=3\nUCX_MAX_EAGER_RAILS=2\nUCX_MAX_RMA_RAILS=2",
        "chosen": f"""\ufeff; a comment
UCX_TLS : sysv,self ; another
# UCX_MAX_RNDV_RAILS=5
[Elsewhere]
CPU model=no such*
UCX_MAX_EAGER_RAILS=4
[Here]
CPU vendor={ask().decode().upper()[:2]}*
UCX_KEEPALIVE_NUM_EPS=7
""",
    }
    for folder, text in files.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "ucx.conf").write_text(text)
    code = """
        from ucomm.aio.ucx_info import current_settings
        from ucomm.core.ucx.config import given
        names = "TLS MAX_RNDV_RAILS MAX_EAGER_RAILS KEEPALIVE_NUM_EPS MAX_RMA_RAILS".split()
        print(*map(given, names))
        print(*map(current_settings().get, names))
    """
    env = {"HOME": tmp_path / "home", "UCX_CONFIG_DIR": tmp_path / "chosen"}
    output = python(code, env=env | {"UCX_MAX_RMA_RAILS": "3"}).succeed()
    assert output == "sysv,self 3 2 7 3\n" * 2


def test_the_folder_that_ucx_was_built_with_is_read(monkeypatch, tmp_path):
    monkeypatch.setattr(ucx_config, "_from_files", {})
    (tmp_path / "etc/ucx").mkdir(parents=True)
    (tmp_path / "etc/ucx/ucx.conf").write_text("UCX_RC_TIMEOUT=5s")
    (tmp_path / "libucs.so").write_bytes(b"../etc/ucx/ucx.conf\0%s/etc/ucx\0" % bytes(tmp_path))
    ucx_config.read_files(str(tmp_path / "libucs.so"), None)
    assert ucx_config.given("RC_TIMEOUT") == "5s"


@pytest.fixture
def rdma_defaults(monkeypatch, tmp_path):
    """The settings on a host with one active port."""
    loader.load()
    for name in [name for name in os.environ if name.startswith("UCX_")]:
        monkeypatch.delenv(name)
    (tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    (tmp_path / "mlx5_0/ports/1/state").write_text("4: ACTIVE\n")
    monkeypatch.setattr(loader, "RDMA_DEVICES", str(tmp_path))
    monkeypatch.setattr(worker_settings, "_RDMA_ACCESS", str(tmp_path))

    def defaults(seconds, *, has_module=True, one_host=False):
        monkeypatch.setattr(worker_settings, "_has_rdma_module", lambda: has_module)
        return worker_settings.worker_defaults(
            one_host=one_host, loopback_only=False, failure_seconds=seconds
        )

    return defaults


@pytest.mark.parametrize(
    ("seconds", "retry", "datagram"),
    [(3, "1.074s", "30s"), (60, "8.59s", "60s"), (61, "17.18s", "61s")],
)
def test_infiniband_is_as_patient_as_the_job(rdma_defaults, seconds, retry, datagram):
    settings = rdma_defaults(seconds)
    assert (settings["RC_TIMEOUT"], settings["UD_TIMEOUT"]) == (retry, datagram)
    assert settings["KEEPALIVE_INTERVAL"] == "1s"


def test_a_device_that_ucx_does_not_use_changes_nothing(rdma_defaults, monkeypatch):
    def is_for_tcp(settings):
        return settings["KEEPALIVE_INTERVAL"] == "inf" and "RC_TIMEOUT" not in settings

    assert is_for_tcp(rdma_defaults(60, has_module=False))
    assert "RC_TIMEOUT" not in rdma_defaults(60, one_host=True)
    for name, value, is_used in [
        ("UCX_TLS", "tcp,sm", False),
        ("UCX_TLS", "rc,tcp", True),
        ("UCX_NET_DEVICES", "eth0", False),
        ("UCX_NET_DEVICES", "^mlx5_0:1", False),
        ("UCX_NET_DEVICES", "eth0,mlx5_0", True),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert is_for_tcp(rdma_defaults(60)) != is_used
