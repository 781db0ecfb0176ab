"""Who takes part, and how each is launched. All traffic stays in shared memory or on loopback."""

import os
import platform
from dataclasses import dataclass, field, replace

from bench.peers import CONDA, OURS, prefix

FRONT = "ucomm-mpi4py"  # the peers' program, run on ucomm
OUR_NAMES = (OURS, FRONT)
PERFTEST, BARE = "ucx_perftest", "bare-c"  # shown as limits, and no peers

_HYDRA_ON_LOOPBACK = ["-launcher", "fork", "-iface", "lo"]


@dataclass(frozen=True)
class Contender:
    """A library with one set of settings."""

    name: str
    package: str | None  # the MPI library under mpi4py; None for ucomm
    launcher: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    broken: tuple[str, ...] = ()  # ways of calling that are known to give wrong results

    @property
    def library(self) -> str:
        """The Python library that the ranks call."""
        return "ucomm" if self.name == OURS else "mpi4py"

    def command(self, ranks: int, module: str, *arguments: str) -> list[str]:
        """The command that runs a module on some ranks."""
        python = [str(prefix(self.package) / "bin/python")] if self.package else []
        return [*self.launcher, "-n", str(ranks), *python, "-m", module, *arguments]


def cores() -> int:
    """How many CPUs the benchmark may use."""
    return len(os.sched_getaffinity(0))


def _ours(crowded: bool, **environment: str) -> list[Contender]:
    # This is what `auto` does for a job that is alone, and here two are up at once.
    binding = ["--bind", "none" if crowded else "core"]
    launcher = [str(prefix(OURS) / "bin/python"), "-m", "ucomm.run", *binding]
    own = Contender(OURS, None, launcher, {"UCX_NET_DEVICES": "lo", **environment})
    return [own, replace(own, name=FRONT, launcher=[*launcher, "--mpi4py"])]


def _peer(name: str, package: str, options: list[str], environment: dict[str, str]) -> Contender:
    common = {
        "MPI4PY_RC_THREAD_LEVEL": "single",  # spares the MPI library its locks
        "OMP_NUM_THREADS": "1",  # ucomm's launcher limits BLAS threads too
        "UCX_TLS": "self,posix,sysv",  # faster than with cross-memory attach (CMA)
        "UCX_NET_DEVICES": "lo",
        "FI_TCP_IFACE": "lo",
    }
    launcher = [str(prefix(package) / "bin/mpiexec"), *options]
    return Contender(name, package, launcher, common | environment)


def _open_mpi(name: str, crowded: bool, package: str = "openmpi", **parameters: str) -> Contender:
    binding = "none" if crowded else "core"
    options = ["--allow-run-as-root", "--map-by", "core:oversubscribe", "--bind-to", binding]
    defaults = {"pml": "ob1", "btl": "self,sm", "mpi_yield_when_idle": str(int(crowded))}
    environment = {f"OMPI_MCA_{key}": value for key, value in (defaults | parameters).items()}
    return _peer(name, package, options, environment)


def _mpich(crowded: bool) -> Contender:
    environment = {}
    if crowded:  # otherwise a waiting rank spins through its whole time slice
        environment["MPIR_CVAR_CH4_PROGRESS_THROTTLE"] = "1"
        environment["MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT"] = "16"
        for collective in "ALLREDUCE", "BARRIER", "BCAST", "REDUCE":
            environment[f"MPIR_CVAR_{collective}_POSIX_INTRA_ALGORITHM"] = "mpir"
    return _peer("mpich", "mpich", [*_HYDRA_ON_LOOPBACK, "-bind-to", "core"], environment)


def _intel(name: str, ranks: int, **variables: str) -> Contender:
    environment = {f"I_MPI_{key}": value for key, value in {"FABRICS": "shm", **variables}.items()}
    environment["LD_LIBRARY_PATH"] = str(prefix("impi-rt") / "lib")
    intel = _peer(name, "impi-rt", _HYDRA_ON_LOOPBACK, environment)
    # On a periodic axis of length 2 it swaps the two neighbours' parts.
    swapping = tuple(f"Neighbor_alltoall{form}" for form in ("", "v", "w"))
    return replace(intel, broken=swapping if ranks == 2 else ())


def contenders(transport: str, ranks: int) -> list[Contender]:
    """ucomm, then the peers, each in the configurations that suit this rank count."""
    crowded = ranks > cores()
    on_ucx = {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
    if transport == "tcp":
        return [
            *_ours(crowded, UCX_TLS="tcp,self"),
            _open_mpi("openmpi", crowded, btl="self,tcp", btl_tcp_if_include="lo"),
        ]
    ucc = _open_mpi(
        "openmpi-ucc", crowded, CONDA, **on_ucx, coll_ucc_enable="1", coll_ucc_priority="100"
    )
    everyone = [
        *_ours(crowded),
        _open_mpi("openmpi", crowded),
        _open_mpi("openmpi-nocma", crowded, smsc="^cma"),
        _open_mpi("openmpi-ucx", crowded, **on_ucx),
        replace(ucc, broken=("float16",)),  # its sums of that type are wrong
        _mpich(crowded),
    ]
    if not crowded:  # coll/sm spins without yielding
        everyone.append(_open_mpi("openmpi-sm", crowded, smsc="^cma", coll_sm_priority="100"))
    if platform.machine() == "x86_64":
        everyone.append(_intel("intel", ranks))
        if crowded:
            waiting = {"WAIT_MODE": "1", "SPIN_COUNT": "1", "THREAD_YIELD": "2"}
            everyone.append(_intel("intel-wait", ranks, **waiting))
    return everyone
