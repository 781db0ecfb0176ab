"""How the tests start the real MPI that ucomm is compared with, on loopback."""

import sys
from pathlib import Path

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
