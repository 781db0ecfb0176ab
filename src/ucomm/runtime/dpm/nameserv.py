"""Publishes ports under service names: in the job's store, and for other jobs on the host."""

from ucomm.bootstrap.wireup import nameserv
from ucomm.runtime.dpm.spawn import root_job_of
from ucomm.runtime.job import Job


def publish(job: Job, service: str, port: str) -> bool:
    """Publish a port. Return False if the job has published this name already, on any host."""
    if nameserv.look_up(service, root_job_of(job), anywhere=False) is not None:
        return False
    if _stored(job, service, None, port) not in (port, None):
        return False
    nameserv.publish(service, port, root_job_of(job))
    return True


def look_up(job: Job, service: str) -> str | None:
    """Return the port that is published under this name, or None."""
    return _stored(job, service) or nameserv.look_up(service, root_job_of(job), anywhere=True)


def unpublish(job: Job, service: str, port: str) -> bool:
    """Remove a name, and return whether this port was published under it."""
    is_stored = _stored(job, service) == port
    if is_stored and job.store is not None:
        job.store.delete(_key(job, service))
    return nameserv.unpublish(service, port) or is_stored


def _stored(job: Job, service: str, expected: bytes | None = b"", port: str = "") -> str | None:
    """Return the port in the job's store, after setting it to ``port`` if it was ``expected``."""
    held = job.store and job.store.compare_and_set(_key(job, service), expected, port.encode())
    return held.decode() if held else None


def _key(job: Job, service: str) -> str:
    return f"ucomm/names/{job.identity[0]}/{service}"
