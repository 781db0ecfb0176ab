"""Faults that ``--plant`` puts into rank 0, to show that the supervisor's checks can fail."""

import ctypes
import os
import subprocess
import time

from stress import steps

_IPC_PRIVATE = 0


def plant(fault, rank, round, lane):
    if rank != 0 or round == 0:
        return
    if fault == "result":
        for dtype in steps.DTYPES:
            steps.pool(dtype)[::50] += 1
    elif fault == "hang":
        time.sleep(3600)
    elif fault == "alarm":
        lane.comms[0].recv(1, "never sent")
    elif fault == "memory":
        ctypes.CDLL(None).malloc(1 << 20)
    elif fault == "descriptors":
        os.open(os.devnull, os.O_RDONLY)
    elif fault == "orphan" and round == 1:
        subprocess.Popen(["sleep", "100"], start_new_session=True)
    elif fault == "segment" and round == 1:
        ctypes.CDLL(None).shmget(_IPC_PRIVATE, 4096, 0o600)
