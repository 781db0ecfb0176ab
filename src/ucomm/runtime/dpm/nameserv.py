"""The names under which jobs publish their ports."""

from ucomm.bootstrap.wireup import nameserv
from ucomm.runtime.dpm.spawn import family_of
from ucomm.runtime.init import Job


def publish(job: Job, service: str, port: str) -> bool:
    """False if the job has published this name already. Its store tells its other hosts."""
    if nameserv.look_up(service, family_of(job), anywhere=False) is not None:
        return False
    if _stored(job, service, None, port) not in (port, None):
        return False
    nameserv.publish(service, port, family_of(job))
    return True


def look_up(job: Job, service: str) -> str | None:
    """The port that was published under this name."""
    return _stored(job, service) or nameserv.look_up(service, family_of(job), anywhere=True)


def unpublish(job: Job, service: str, port: str) -> bool:
    """Whether this port was published under this name."""
    is_stored = _stored(job, service) == port
    if is_stored and job.store is not None:
        job.store.delete(_key(job, service))
    return nameserv.unpublish(service, port) or is_stored


def _stored(job: Job, service: str, expected: bytes | None = b"", port: str = "") -> str | None:
    """What the job's store holds, after replacing ``expected``."""
    held = job.store and job.store.compare_and_set(_key(job, service), expected, port.encode())
    return held.decode() if held else None


def _key(job: Job, service: str) -> str:
    return f"ucomm/names/{job.identity[0]}/{service}"
