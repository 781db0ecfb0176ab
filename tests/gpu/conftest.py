import pytest
from support.device_process import device_environment
from support.devices import PATHS
from support.jobs import Job


@pytest.fixture(scope="session")
def device_job():
    """``device_job(size, path, hosts)`` gives a running Job whose ranks have devices."""
    jobs = {}

    def get(size, path="direct", hosts=None):
        key = size, path, hosts
        if key not in jobs or not jobs[key].alive:
            jobs[key] = Job(size, hosts=hosts, environment=device_environment() | PATHS[path])
            jobs[key].run(_use_first_device)
        return jobs[key]

    yield get
    for running in jobs.values():
        running.close()


def _use_first_device(_comm):
    from support.devices import use_device

    use_device(0)
