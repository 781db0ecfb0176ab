"""The fixtures that run jobs on device arrays."""

import pytest
from support import nccl
from support.device_process import device_environment
from support.devices import PATHS


@pytest.fixture(scope="module")
def device_job(job):
    """``device_job(size, path, hosts)`` gives a running Job whose ranks have devices."""

    def get(size, path="direct", hosts=None):
        environment = device_environment() | PATHS[path]
        if path == "nccl":
            environment |= nccl.environment()
        prepare = _pose_as_host if path == "nccl" else _use_first_device
        return job(size, hosts=hosts, environment=environment, prepare=prepare)

    return get


@pytest.fixture(scope="module")
def unshared_jobs(job_pool):
    """Keeps a module's jobs from all other modules, for tests that leave or count driver calls.

    UCX keeps a request that a CUDA failure has stalled, and each later poll then calls the driver.
    """
    job_pool.shrink(0)
    yield
    job_pool.shrink(0)


def _use_first_device(_comm):
    from support.devices import use_device

    use_device(0)


def _pose_as_host(comm):
    nccl.pose_as_host(comm.rank)
    _use_first_device(comm)
