"""Assigns GPUs to ranks (``--gpus``), by means of CUDA_VISIBLE_DEVICES."""

import ctypes
import os
import subprocess
from collections.abc import Mapping, Sequence

from ucomm._util.env_vars import VISIBLE_GPUS
from ucomm._util.interpreter import helper_command
from ucomm.errors import ConfigError, Error, TimeoutError

_DRIVER_SECONDS = 120.0
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_JAX_PREALLOCATES = "XLA_PYTHON_CLIENT_PREALLOCATE"
_JAX_MEMORY_SETTINGS = (
    _JAX_PREALLOCATES,
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)


def choose(numbers: Sequence[int] | None, seconds: float | None = None) -> list[str]:
    """Return the names that CUDA_VISIBLE_DEVICES uses for some of the visible GPUs.

    ``numbers`` are indices among the visible GPUs, and None means all of them.
    """
    count = _count(_DRIVER_SECONDS if seconds is None else min(seconds, _DRIVER_SECONDS))
    setting = os.environ.get(VISIBLE_GPUS)
    restriction = "" if setting is None else f" with {VISIBLE_GPUS}={setting!r}"
    if count == 0:
        raise ConfigError(f"the CUDA driver finds no GPU{restriction}")
    listed = map(str, range(count)) if setting is None else setting.split(",")
    names = [name.strip() for name in listed][:count]  # the driver stops at an invalid entry
    for number in numbers or ():
        if number >= count:
            raise ConfigError(
                f"there is no GPU {number}: the CUDA driver finds {count}{restriction}, "
                "numbered from 0"
            )
    return names if numbers is None else [names[number] for number in numbers]


def choose_for_option(request: str) -> list[str]:
    """Call `choose` for the value of ``--gpus``, and name that option in errors."""
    try:
        return choose(None if request == "all" else list(map(int, request.split(","))))
    except Error as error:
        raise ConfigError(f"--gpus {request}: {error}") from None


def sharing_variables(
    gpus: Sequence[str], local_rank: int, local_size: int, environment: Mapping[str, str]
) -> dict[str, str]:
    """The variables for a rank that shares its GPU with another.

    They stop JAX from preallocating three quarters of its memory, unless the user has a setting for
    that.
    """
    dealt = [gpus[rank % len(gpus)] for rank in range(local_size)]
    is_shared = dealt.count(dealt[local_rank]) > 1
    has_chosen = any(name in environment for name in _JAX_MEMORY_SETTINGS)
    return {_JAX_PREALLOCATES: "false"} if is_shared and not has_chosen else {}


def _count(seconds: float) -> int:
    """Return the number of visible GPUs, which a child process gets from the driver.

    Once initialized, the driver neither survives a fork nor reads CUDA_VISIBLE_DEVICES again.
    """
    try:
        answer = subprocess.run(
            helper_command(__name__),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"the CUDA driver did not list its GPUs in {seconds:g} s") from None
    last_line = answer.stdout.strip().rpartition("\n")[2]
    if not last_line.isdecimal():
        raise ConfigError(last_line or "the CUDA driver crashed when asked for its GPUs")
    return int(last_line)


def main() -> None:
    """The child process. It prints the number of visible GPUs, or why that is unknown."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        print(f"NVIDIA's driver is missing ({error})")
        return
    count = ctypes.c_int(0)
    call, status = "cuInit", driver.cuInit(0)
    if status == 0:
        call, status = "cuDeviceGetCount", driver.cuDeviceGetCount(ctypes.byref(count))
    if status in (0, _NO_DEVICE):
        print(count.value)
    else:
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        reason = name.value.decode() if name.value else f"status {status}"
        print(f"{call} failed with {reason}; check the driver and {VISIBLE_GPUS}")
