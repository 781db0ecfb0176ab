"""The variables that torchrun and mpiexec give a rank, for programs that look for those."""

import _socket  # the socket module would delay the ranks' start
import os

from ucomm._util import env_vars

_WITHOUT_FLAG = os.path.abspath(os.path.join(__file__, "../../../dropin/site/without-flag"))

# An outer launcher's, which would contradict ours. MPICH aborts if it finds PMIx's beside PMI's.
_OUTER_TORCHRUN = ("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE")
_OUTER_MPIEXEC = (
    *("PMI_FD", "PMI_ID", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_RANK"),
    *("MV2_COMM_WORLD_", "OMPI_COMM_WORLD_"),
)


class Node:
    """A host's place in its job: number ``index`` of ``count``, where rank 0's host is the first.

    ``master_address`` is that of rank 0's host, and ``master_port`` is free there.
    """

    def __init__(self, index: int, count: int, master_address: str, master_port: int) -> None:
        self.index = index
        self.count = count
        self.master_address = master_address
        self.master_port = master_port


def free_port() -> int:
    """A TCP port that nothing on this host uses now."""
    probe = _socket.socket(_socket.AF_INET, _socket.SOCK_STREAM)
    try:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
    finally:
        probe.close()


def add_launcher_variables(
    environment: dict[str, str], chosen: dict[str, str], node: Node, ranks: list[int], size: int
) -> None:
    """Add torchrun's variables to a rank's environment, and under ``--mpi4py`` mpiexec's.

    ``ranks`` are those of its host. They replace inherited variables, but not the ``chosen`` ones,
    which the user has given to this job.
    """
    rank = environment[env_vars.RANK]
    place = rank, str(size), str(ranks.index(int(rank))), str(len(ranks))
    if node.count == 1 and "TORCHELASTIC_RUN_ID" not in environment:  # else an outer launcher's
        master = "MASTER_ADDR", "MASTER_PORT"
        chosen = {name: environment[name] for name in master if environment.get(name)} | chosen
    ours, outer = _like_torchrun(node, *place), list(_OUTER_TORCHRUN)
    if env_vars.MPIEXEC_PYTHON in environment:
        ours |= _like_mpiexec(*place)
        outer += [name for name in environment if name.startswith(_OUTER_MPIEXEC)]
    elif size > 1:
        path = environment.get("PYTHONPATH")
        environment["PYTHONPATH"] = _WITHOUT_FLAG + (f"{os.pathsep}{path}" if path else "")
    for name in outer:
        if name not in chosen:
            environment.pop(name, None)
    # A port alone does not ask for PyTorch's own store, so it counts as ours.
    ours["MASTER_PORT"] = chosen.get("MASTER_PORT", ours["MASTER_PORT"])
    ours = {name: ours[name] for name in ours if name not in chosen or name == "MASTER_PORT"}
    environment |= ours
    environment[env_vars.LAUNCHED] = " ".join(f"{name}={ours[name]}" for name in ours)


def _like_torchrun(
    node: Node, rank: str, size: str, local_rank: str, local_size: str
) -> dict[str, str]:
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": str(node.index),
        "GROUP_WORLD_SIZE": str(node.count),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": size,
        "MASTER_ADDR": node.master_address,
        "MASTER_PORT": str(node.master_port),
        "TORCHELASTIC_RUN_ID": f"ucomm-{node.master_address}-{node.master_port}",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def _like_mpiexec(rank: str, size: str, local_rank: str, local_size: str) -> dict[str, str]:
    """Open MPI's and MPICH's. None names a connection, so an MPI library would still run alone."""
    return {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": size,
        "OMPI_COMM_WORLD_LOCAL_RANK": local_rank,
        "OMPI_COMM_WORLD_LOCAL_SIZE": local_size,
        "OMPI_COMM_WORLD_NODE_RANK": local_rank,
        "PMI_RANK": rank,
        "PMI_SIZE": size,
        "MPI_LOCALRANKID": local_rank,
        "MPI_LOCALNRANKS": local_size,
    }
