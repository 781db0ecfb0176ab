"""Finds the limits of this host and process that would hurt a job, and their remedies."""

import glob
import os
import resource
from collections.abc import Iterator
from typing import NamedTuple

from ucomm.bootstrap.launcher import cpu_binding
from ucomm.core.ucx import config, resource_limits, tls
from ucomm.info.ucx import Ucx

_PEERS = 256  # a job of a size that anybody may grow to
_TASKS_PER_RANK = 8  # ucomm's threads, UCX's, and a few of the program's
_LOCKED_BYTES = 1 << 30
_RDMA_TRANSPORTS = ("rc_", "ud_", "dc_", "srd")


class Limit(NamedTuple):
    """A problem that a job would meet, and its remedy."""

    problem: str
    remedy: str


def find(ucx: Ucx | None, cuda_problem: str | None) -> list[Limit]:
    """List the problems for a job with a rank on each CPU. ``ucx`` is None if it cannot start."""
    ranks = max(len(os.sched_getaffinity(0)), 2)
    limits = [*_of_process(ranks), *_of_cpus()]
    if ucx is not None:
        limits += [
            *_of_shared_memory(),
            *_of_settings(ucx),
            *_of_rdma(ucx),
            *_of_gpus(ucx, cuda_problem),
        ]
    return limits


def _of_shared_memory() -> Iterator[Limit]:
    from ucomm.core.worker.worker import can_share_memory  # which needs UCX loaded

    chosen = config.given("TLS")
    if not tls.allows_shared_memory(chosen):
        yield Limit(
            f"UCX_TLS={chosen} rules out shared memory, so the ranks of a host will use the "
            "network stack.",
            "Unset UCX_TLS, or allow sm in it.",
        )
    elif not can_share_memory():
        yield Limit(
            "There is no shared memory, so the ranks of a host will talk through the network "
            "stack, which is far slower.",
            resource_limits.SHARED_MEMORY_REMEDY,
        )


def _of_process(ranks: int) -> Iterator[Limit]:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if files < resource_limits.descriptors_for(_PEERS):
        yield Limit(
            f"A process may open only {files} files, and a rank that talks to {_PEERS} others "
            f"needs {resource_limits.descriptors_for(_PEERS)}.",
            "Raise the hard limit, `ulimit -Hn`: nofile in limits.conf, or Docker's --ulimit.",
        )
    tasks = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if 0 <= tasks < _TASKS_PER_RANK * ranks:
        yield Limit(
            f"This user may run only {tasks} processes and threads, and {ranks} ranks need about "
            f"{_TASKS_PER_RANK * ranks}.",
            "Raise `ulimit -u`.",
        )


def _of_cpus() -> Iterator[Limit]:
    allowed = len(os.sched_getaffinity(0))
    if allowed == 1 and (os.cpu_count() or 1) > 1:
        yield Limit(
            f"This process may use only 1 of the host's {os.cpu_count()} CPUs, so ranks that it "
            "starts will take turns.",
            "Start it without taskset, or ask for more CPUs (Slurm: --cpus-per-task).",
        )
    time, _, period = cpu_binding.read_quota().partition(" ")
    if time.isdigit() and period.isdigit() and int(time) < allowed * int(period):
        yield Limit(
            f"The cgroup's quota is {int(time) / int(period):g} of the {allowed} CPUs. Waiting "
            "ranks spin, so with more ranks than that the kernel will pause them all.",
            "Start fewer ranks, or give the container whole CPUs (Docker: --cpuset-cpus).",
        )


def _of_settings(ucx: Ucx) -> Iterator[Limit]:
    if not any(name.startswith(("tcp", *_RDMA_TRANSPORTS)) for name in ucx.transports):
        settings = [f"UCX_{name}" for name in ("TLS", "NET_DEVICES") if config.given(name)]
        yield Limit(
            "UCX has no network transport, so a job cannot span hosts.",
            f"Unset or correct {' and '.join(settings)}." if settings else "Bring up an interface.",
        )


def _of_rdma(ucx: Ucx) -> Iterator[Limit]:
    devices = ", ".join(sorted(map(os.path.basename, glob.glob("/sys/class/infiniband/*"))))
    if not devices:
        return
    if not any(name.startswith(_RDMA_TRANSPORTS) for name in ucx.transports):
        yield Limit(
            f"UCX does not use this host's RDMA devices ({devices}), so hosts will talk by TCP.",
            "Install rdma-core, let this process open /dev/infiniband, and check UCX_TLS and "
            "UCX_NET_DEVICES."
            if ucx.has_module("ib")
            else "Set UCOMM_UCX_DIR to a UCX that was built for them, such as the cluster's.",
        )
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if 0 <= locked < _LOCKED_BYTES:
        yield Limit(
            f"A process may lock only {locked >> 10} KiB of memory, and RDMA locks what it sends.",
            "Set `ulimit -l unlimited`: memlock in limits.conf, or Docker's --ulimit memlock=-1.",
        )


def _of_gpus(ucx: Ucx, cuda_problem: str | None) -> Iterator[Limit]:
    if cuda_problem is not None and glob.glob("/dev/nvidia[0-9]*"):
        yield Limit("This host has a GPU, but calls will refuse its arrays.", f"{cuda_problem}.")
    if cuda_problem is None and "cuda_copy" not in ucx.transports:
        yield Limit(
            "UCX has no CUDA transport, so device arrays will be staged through host memory.",
            "Allow cuda in UCX_TLS." if ucx.has_module("cuda") else "Use a UCX built with CUDA.",
        )
