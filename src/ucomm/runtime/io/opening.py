"""Opens a file on all ranks, or on none."""

import errno
import os
import stat
from contextlib import suppress
from typing import NamedTuple

from ucomm._util.host_id import host_identity, machine_of
from ucomm.runtime.io.agreement import Ranks
from ucomm.runtime.io.collective import SharedFile
from ucomm.runtime.io.raw import RawFile, file_error

_MACHINE = machine_of(host_identity())


class _Identity(NamedTuple):
    """Which file on a machine's own disks a rank has opened."""

    disk: tuple[str, int]
    inode: int
    size: int


def open_shared(
    ranks: Ranks, call: str, path: str, flags: int, mode: int = 0o666, shown: str | None = None
) -> SharedFile:
    """Open a file with the flags of ``os.open``. Errors name it as ``shown``, if that is given.

    Only rank 0 creates it, so a rank that does not share its folder finds no file.
    """
    shown = shown or path
    raw, is_new = None, False
    try:
        if flags & os.O_CREAT:
            with ranks.alone(call, shown):
                if ranks.rank == 0:
                    raw, is_new = _create(path, flags, mode, shown)
            ranks.agree(call)
        with ranks.alone(call, shown):
            raw = raw or _open_plain(path, flags, shown)
            found = os.fstat(raw.descriptor)
        own = _Identity((_MACHINE, found.st_dev), found.st_ino, found.st_size)
        identities = ranks.share(
            call, own if raw.is_local and stat.S_ISREG(found.st_mode) else None
        )
        with ranks.alone(call):
            _require_same(call, shown, identities, flags & os.O_ACCMODE != os.O_RDONLY)
        return SharedFile(ranks, raw, all(identities))
    except BaseException:
        with suppress(OSError):
            if is_new:
                os.unlink(path)
            if raw is not None:
                raw.close()
        raise


def synchronize(descriptor: int) -> None:
    """Wait until a file or folder is on its disk, if it is of a kind that has one."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise


def _create(path: str, flags: int, mode: int, shown: str) -> tuple[RawFile, bool]:
    """Open or create a file, and say whether it is new."""
    try:
        return _open(path, flags | os.O_EXCL, mode, shown), True
    except FileExistsError:
        if flags & os.O_EXCL:
            raise
    return _open(path, flags, mode, shown), False


def _open_plain(path: str, flags: int, shown: str) -> RawFile:
    """Open a file that must be there."""
    try:
        return _open(path, flags & ~(os.O_CREAT | os.O_EXCL), 0, shown)
    except FileNotFoundError as error:
        if flags & os.O_CREAT:
            error.strerror = "rank 0 has made the file, but this path does not lead to it"
        raise


def _open(path: str, flags: int, mode: int, shown: str) -> RawFile:
    """Open a file or device. A pipe is refused, where opening it might wait for ever."""
    flags |= os.O_NONBLOCK
    descriptor = None
    if flags & os.O_WRONLY:
        with suppress(PermissionError):  # only a readable file can be mapped
            descriptor = os.open(path, flags & ~os.O_WRONLY | os.O_RDWR, mode)
    raw = RawFile(os.open(path, flags, mode) if descriptor is None else descriptor, shown)
    kind = os.fstat(raw.descriptor).st_mode
    if stat.S_ISDIR(kind) or stat.S_ISFIFO(kind):
        raw.close()
        code = errno.EISDIR if stat.S_ISDIR(kind) else errno.ESPIPE
        raise OSError(code, f"it is a {'folder' if stat.S_ISDIR(kind) else 'pipe'}, not a file")
    os.set_blocking(raw.descriptor, True)
    return raw


def _require_same(call: str, path: str, identities: list[_Identity | None], writes: bool) -> None:
    """Refuse files that are certainly different. For reading, each disk may hold a copy."""
    local = [(rank, each) for rank, each in enumerate(identities) if each]
    inodes: dict[tuple[str, int], int] = {}
    for rank, theirs in local:
        first_rank, first = local[0]
        is_copy = not writes and theirs.size == first.size
        if inodes.setdefault(theirs.disk, theirs.inode) != theirs.inode or not (
            theirs.disk == first.disk or is_copy
        ):
            text = f"the path leads to different files on ranks {first_rank} and {rank}"
            raise file_error(call, errno.EXDEV, path, f"{text}; use a folder that all ranks share")
