"""The simulated driver is as strict as it claims, to the real cuda-bindings and the real UCX."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import simulator

pytestmark = [pytest.mark.gpu, pytest.mark.simulator]

CHECKS = simulator.SOURCES / "checks"
CHECK_NAMES = [
    name
    for path in sorted(CHECKS.glob("*.py"))
    for name in re.findall(r"^def check_(\w+)", path.read_text(), re.MULTILINE)
]
MESSAGE = 1 << 20
UCX_SETTINGS = {
    "UCX_TLS": "^tcp,ib",
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_MEMTYPE_CACHE": "n",
    "UCX_MEM_EVENTS": "n",
    "UCX_MEM_MMAP_HOOK_MODE": "none",
    "UCX_VFS_ENABLE": "n",
}
OVER_TCP = {"UCX_TLS": "tcp,cuda_copy,self", "UCX_NET_DEVICES": "lo"}


def environment(**options):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("UCX_", "CUDA_"))
    }
    return inherited | simulator.environment(**options)


@pytest.fixture(scope="module")
def run_check(tmp_path_factory):
    log = tmp_path_factory.mktemp("simulator") / "log"
    with (
        log.open("w") as errors,
        log.open() as new_errors,
        subprocess.Popen(
            [sys.executable, "-m", "gpu.simulator.checks"],
            cwd=simulator.ROOT / "tests",
            env=environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as server,
    ):

        def run(name):
            print(f"check_{name}", file=server.stdin, flush=True)
            return server.stdout.readline().strip(), new_errors.read()

        yield run


@pytest.mark.lengthy
@pytest.mark.parametrize("name", CHECK_NAMES)
def test_driver(run_check, name):
    exit_code, errors = run_check(name)
    assert exit_code == "0", errors


@pytest.fixture(scope="module")
def transfer(tmp_path_factory):
    """Gives each side's bytes copied to, from and between devices, and its count of contexts."""
    ucx = Path(importlib.util.find_spec("libucx").origin).parent
    driver = simulator.environment()["LD_LIBRARY_PATH"].split(os.pathsep)[0]
    program = tmp_path_factory.mktemp("simulator") / "ucx_transfer"
    command = [*simulator.COMPILER, "-O1", CHECKS / "ucx_transfer.c", "-o", program]
    command += [f"-I{ucx}/include", f"-L{ucx}/lib", f"-Wl,--disable-new-dtags,-rpath,{ucx}/lib"]
    subprocess.run([*command, "-lucp", "-lucs", f"{driver}/libcuda.so.1"], check=True, timeout=60)

    def transfer(sender, receiver, settings=(), **options):
        finished = subprocess.run(
            [program, str(MESSAGE), sender, receiver],
            env=environment(**options) | UCX_SETTINGS | dict(settings),
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert finished.returncode == 0, finished.stdout + finished.stderr
        sides = dict(re.findall(r"^(sender|receiver) (.*)", finished.stdout, re.MULTILINE))
        return [[int(word) for word in sides[role].split()] for role in ("sender", "receiver")]

    return transfer


@pytest.mark.parametrize("nvlink", [False, True])
@pytest.mark.parametrize("receiver", ["device:0", "device:1"])
def test_ucx_copies_directly_between_devices(transfer, receiver, nvlink):
    copier, bystander = [0, 0, MESSAGE, 1], [0, 0, 0, 1]
    expected = [bystander, copier] if nvlink else [copier, bystander]
    assert transfer("device:0", receiver, nvlink=nvlink) == expected


@pytest.mark.parametrize(
    ("sender", "receiver", "settings"),
    [
        ("device", "host", {}),
        ("host", "device", {}),
        ("host", "host", {}),
        ("pooled", "device", {}),
        ("managed", "managed", {}),
        ("device", "device", OVER_TCP),
    ],
)
def test_ucx_stages_everything_else(transfer, sender, receiver, settings):
    assert transfer(f"{sender}:0", f"{receiver}:0", settings) == [
        [0, 0, 0, 0] if sender == "host" else [0, MESSAGE, 0, 1],
        [0, 0, 0, 0] if receiver == "host" else [MESSAGE, 0, 0, 1],
    ]
