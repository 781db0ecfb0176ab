"""The launcher's --gpus and spawn's gpus= give each rank its device."""

import os

import pytest
from support import simulator
from support.device_process import device_environment

import ucomm
from ucomm.bootstrap.launcher.gpu_binding import sharing_variables

pytestmark = pytest.mark.gpu

FIRST, SECOND = simulator.UUIDS

# Prints what the driver itself shows to the rank: its devices' UUIDs, in order.
SHOW_DEVICES = """
    import ctypes, uuid
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    assert driver.cuInit(0) == driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    names = []
    for device in range(count.value):
        raw = ctypes.create_string_buffer(16)
        assert driver.cuDeviceGetUuid(raw, device) == 0
        names.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    print(rank, *names)
"""


def seen_by_ranks(launch, size, *flags, visible=None):
    setting = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    output = launch(size, SHOW_DEVICES, *flags, env=device_environment() | setting).succeed()
    return [line.split()[1:] for line in sorted(output.splitlines())]


def test_each_rank_sees_every_device_and_its_own_first(launch):
    (devices,) = seen_by_ranks(launch, 1)
    turned = devices[1:] + devices[:1]
    assert seen_by_ranks(launch, 2, "--gpus", "all") == [devices, turned]


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("gpus", "visible", "expected"),
    [
        ("all", "0,1", [[FIRST, SECOND], [SECOND, FIRST], [FIRST, SECOND]]),
        ("1", "0,1", [[SECOND]] * 3),
        ("1,1,0", "0,1", [[SECOND, FIRST], [SECOND, FIRST], [FIRST, SECOND]]),
        ("0", "1,0", [[SECOND]] * 3),
        ("all", "1,-1,0", [[SECOND]] * 3),
        ("all", f"{SECOND},{FIRST[:12]}", [[SECOND, FIRST], [FIRST, SECOND], [SECOND, FIRST]]),
    ],
)
def test_numbers_count_the_visible_devices(launch, gpus, visible, expected):
    assert seen_by_ranks(launch, 3, f"--gpus={gpus}", visible=visible) == expected


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("gpus", "visible", "reason"),
    [
        ("0,2", "0,1", "there is no GPU 2: the CUDA driver finds 2"),
        ("1", "1", "there is no GPU 1: the CUDA driver finds 1 with CUDA_VISIBLE_DEVICES='1'"),
        ("all", "", "finds no GPU with CUDA_VISIBLE_DEVICES=''"),
        ("all", "0,0", "cuInit failed with CUDA_ERROR_INVALID_DEVICE"),
        *((text, "0,1", 'needs "all" or device') for text in ("", "0,", "-1", "0 1", "all,0")),
    ],
)
def test_nothing_starts_without_the_devices(launch, gpus, visible, reason):
    environment = device_environment() | {"CUDA_VISIBLE_DEVICES": visible}
    done = launch(2, "print('started')", "--gpus", gpus, env=environment).finish()
    assert (done.returncode, done.out) == (2, "")
    assert reason in done.err


def test_jax_is_kept_from_preallocating_only_a_shared_gpu():
    def restrained(gpus, size, **environment):
        return [bool(sharing_variables(gpus, rank, size, environment)) for rank in range(size)]

    assert sharing_variables(["0"], 0, 2, {}) == {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert restrained(["0", "1"], 2) == [False, False]
    assert restrained(["0", "1"], 3) == [True, False, True]
    assert restrained(["1", "1", "0"], 3) == [True, True, False]
    for name in "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION":
        assert restrained(["0"], 2, **{name: "1"}) == [False, False]


@pytest.mark.simulator
def test_ranks_that_share_a_gpu_are_started_so(launch):
    code = 'import os; print(rank, os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))'
    output = launch(3, code, "--gpus", "all", env=device_environment()).succeed()
    assert sorted(output.splitlines()) == ["0 false", "1 None", "2 false"]


def test_a_driver_that_does_not_load_is_named(launch, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    done = launch(1, "pass", "--gpus", "all", env={"LD_LIBRARY_PATH": str(tmp_path)}).finish()
    assert done.returncode == 2
    assert done.err.startswith("ucomm.run: --gpus all: NVIDIA's driver is missing")


@pytest.mark.lengthy
@pytest.mark.simulator
def test_spawn_deals_devices_too(monkeypatch):
    for name, value in (device_environment() | {"CUDA_VISIBLE_DEVICES": "1,0"}).items():
        monkeypatch.setenv(name, value)

    def visible(comm):
        return os.environ["CUDA_VISIBLE_DEVICES"]

    assert ucomm.spawn(visible, 3, gpus="all", timeout=60) == ["1,0", "0,1", "1,0"]
    assert ucomm.spawn(visible, 2, gpus=[1], timeout=60) == ["0", "0"]
    assert ucomm.spawn(visible, 2, timeout=60) == ["1,0", "1,0"]
    with pytest.raises(ucomm.ConfigError, match="there is no GPU 2"):
        ucomm.spawn(visible, 2, gpus=range(3))


@pytest.mark.parametrize(
    ("gpus", "error"),
    [
        *((gpus, TypeError) for gpus in (2, True, [0.0], [True], ["0"], {0})),
        *((gpus, ValueError) for gpus in ("0,1", [], [-1])),
    ],
)
def test_spawn_refuses_a_bad_list(gpus, error):
    with pytest.raises(error, match='gpus must be "all" or a list'):
        ucomm.spawn(print, 2, gpus=gpus)
