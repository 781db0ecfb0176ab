"""The names of the environment variables that give a process its rank and its settings."""

import os

STORE = "UCOMM_STORE"
RANK = "UCOMM_RANK"
SIZE = "UCOMM_SIZE"
TOKEN = "UCOMM_TOKEN"
RANK_VARIABLES = (STORE, RANK, SIZE, TOKEN)

# Which of the launcher's programs a rank runs, counted from 0.
APPNUM = "UCOMM_APPNUM"

# Children inherit RANK_VARIABLES, so this one says which process they are meant for.
OWNER = "UCOMM_OWNER"

# The address of the launcher's own store, which rank 0 therefore need not start.
LAUNCHER_STORE = "UCOMM_LAUNCHER_STORE"

# The variables that the launcher has set in torchrun's and mpiexec's place, as NAME=VALUE words.
# It has no UCOMM_ prefix, so that it stays with them when a program removes ucomm's variables.
LAUNCHED = "LAUNCHED_BY_UCOMM"

# Set under --mpi4py: the Python that dropin/bin/mpiexec runs the launcher with.
MPIEXEC_PYTHON = "UCOMM_MPIEXEC_PYTHON"

# Seconds until a silent host is taken for dead, and until a wait is logged.
FAILURE_TIMEOUT = "UCOMM_FAILURE_TIMEOUT"
SLOW_WAIT = "UCOMM_SLOW_WAIT"

# Which network interface carries a job's TCP traffic between hosts.
INTERFACE = "UCOMM_INTERFACE"

# An address of its host, at which a job on one host can be reached by the jobs of others.
REACHABLE_AT = "UCOMM_REACHABLE_AT"

# How many processes a program may usefully have, under the name that MPICH gives it.
UNIVERSE_SIZE = "MPIEXEC_UNIVERSE_SIZE"

# Where published names are kept.
NAMES_DIR = "UCOMM_NAMES_DIR"

# For a spawned job: its family, and the port at which its parents wait. See runtime/dpm/spawn.py.
PARENT = "UCOMM_PARENT"

# Seconds to wait for the job's store to appear.
JOIN_TIMEOUT = "UCOMM_JOIN_TIMEOUT"

# Where rank 0 of another launcher's job may leave a file for the other ranks.
JOBS_DIR = "UCOMM_JOBS_DIR"

# The command that logs in to another host.
SSH = "UCOMM_SSH"

# A host's name, freely chosen: ranks with different ones count as being on different hosts.
HOST = "UCOMM_HOST"

# The GPUs that a process sees.
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

# The same, where --gpus has put them in another order than for the host's first rank.
ROTATED_GPUS = "UCOMM_ROTATED_GPUS"

# What to record of the calls. See profiling/report/options.py.
STATS = "UCOMM_STATS"
TRACE = "UCOMM_TRACE"
TRACE_LIMIT = "UCOMM_TRACE_LIMIT"
NVTX = "UCOMM_NVTX"

# Set if the launcher collects the profile, so that rank 0 need not start a collector.
COLLECTED = "UCOMM_COLLECTED"

# With "0", no schedule or plan is kept between calls. See caches.py.
CACHES = "UCOMM_CACHES"

# The unknown variables that have been warned of.
WARNED = "UCOMM_WARNED"

# The key under which ranks wait for a store's first job. See runtime/rendezvous.py.
FIRST_OUTCOME_KEY = "ucomm/0/outcome"


def owner_value(store: str, rank: int, pid: int | str) -> str:
    """The value of OWNER that assigns a rank of the job at ``store`` to process ``pid``."""
    return f"{store}/{rank}/{pid}"


def launched_with() -> dict[str, str]:
    """The variables that LAUNCHED lists, with the values that the launcher gave them."""
    words = (word.partition("=") for word in os.environ.get(LAUNCHED, "").split())
    return {name: value for name, _, value in words}
