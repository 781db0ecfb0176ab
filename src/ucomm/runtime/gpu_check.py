"""Warns a rank that ends up on another GPU than its program presumably meant.

``--gpus`` rotates the devices, so the habitual ``set_device(local_rank)`` picks another rank's. And
joining starts the driver, which then ignores a change of the visible devices. No library reports
either, so a thread asks the driver until the process has its first context.
"""

import atexit
import ctypes
import os
import threading
import time

from ucomm._util import env_vars
from ucomm._util.format import warn

_POLL_SECONDS = 0.25


def watch_first_context(rank: int) -> None:
    """Start watching, if this rank, which has just joined, has several GPUs to choose from."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    visible = os.environ.get(env_vars.VISIBLE_GPUS)
    is_started = _device_count(driver) > 1
    is_rotated = visible is not None and visible == os.environ.get(env_vars.ROTATED_GPUS)
    once = threading.Lock()
    pid = os.getpid()

    def check() -> bool:
        """Warn if the rank uses an unexpected GPU. Returns whether the watch is over."""
        used = _devices_in_use(driver) if os.getpid() == pid else []  # not in a forked child
        if not (used and once.acquire(blocking=False)):
            return bool(used)
        wanted = os.environ.get(env_vars.VISIBLE_GPUS)
        if wanted != visible and is_started:
            warn(
                f"rank {rank} has changed {env_vars.VISIBLE_GPUS} after joining, which has no "
                "effect on this process. Set it earlier, or use --gpus or set_device."
            )
        elif wanted == visible and is_rotated and 0 not in used:
            warn(
                f"rank {rank} uses its device {used[0]}, but --gpus has made its own GPU its "
                f"device 0 ({env_vars.VISIBLE_GPUS}={visible}). Select that or none; "
                "set_device(comm.local_rank) is for jobs without --gpus."
            )
        return True

    def poll() -> None:
        while not check():
            time.sleep(_POLL_SECONDS)

    if (is_started or is_rotated) and not check():
        atexit.register(check)
        threading.Thread(target=poll, name="ucomm-gpu-check", daemon=True).start()


def _device_count(driver: ctypes.CDLL) -> int:
    """Return the number of devices; 0 until the driver has been started."""
    count = ctypes.c_int()
    return count.value if driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else 0


def _devices_in_use(driver: ctypes.CDLL) -> list[int]:
    """List the devices whose primary context is active, without starting the driver."""
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    state = ctypes.byref(flags), ctypes.byref(is_active)
    return [
        device
        for device in range(_device_count(driver))
        if driver.cuDevicePrimaryCtxGetState(device, *state) == 0 and is_active.value
    ]
