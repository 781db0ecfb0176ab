"""How the tests start the real MPI that ucomm is compared with, on loopback."""

import subprocess
import sys
from pathlib import Path

from support.jobs import LIMIT, clean_environment

MPIEXEC = [str(Path(sys.executable).with_name("mpiexec")), "-launcher", "fork", "-iface", "lo"]
SETTINGS = {
    "UCX_TLS": "self,posix,sysv",
    "FI_TCP_IFACE": "lo",
    "OMP_NUM_THREADS": "1",
    # Without these, a waiting rank spins through its time slice when ranks outnumber cores.
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "16",
    **{
        f"MPIR_CVAR_{collective}_POSIX_INTRA_ALGORITHM": "mpir"
        for collective in ("ALLREDUCE", "BARRIER", "BCAST", "REDUCE")
    },
}


def record(size, module, folder):
    """Run a module on mpi4py. Returns the folder, in which each rank leaves its results."""
    finished = subprocess.run(
        [*MPIEXEC, "-n", str(size), sys.executable, "-m", "mpi4py", "-m", module, str(folder)],
        env=clean_environment(**SETTINGS, MPIEXEC_TIMEOUT=str(LIMIT)),  # it ends its ranks itself
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=2 * LIMIT,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return str(folder)
