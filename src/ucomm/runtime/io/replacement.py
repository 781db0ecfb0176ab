"""Replaces a file so that a kill at any moment leaves the old one or the new one, whole.

The ranks write a *draft*, which is renamed once it is on disk. It has a random name, so a rank
that does not share rank 0's folder cannot find it. It lies in a hidden folder that is named after
the file, where the next replacement finds and deletes the drafts that kills have left.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ucomm.runtime.io.agreement import Ranks
from ucomm.runtime.io.collective import SharedFile
from ucomm.runtime.io.opening import open_shared, synchronize

_LONGEST_NAME = 200  # bytes; file systems allow 255
_ACL = "system.posix_acl_access"


@contextmanager
def replacing(ranks: Ranks, call: str, path: str) -> Iterator[SharedFile]:
    """Give all ranks a new file, which takes the place of ``path`` if the block ends normally."""
    with ranks.alone(call, path):
        if os.path.basename(path) in ("", os.curdir):  # which realpath would drop
            raise OSError(errno.EISDIR, "the path names a folder, not a file")
        target = os.path.realpath(path)  # so that a link stays one
        folder = _folder_for(target)
        old = _prepare(target, folder) if ranks.rank == 0 else None
    draft = file = None
    try:
        draft = os.path.join(folder, ranks.share(call, os.urandom(8).hex())[0])
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        file = open_shared(ranks, call, draft, flags, 0o666 if old is None else 0o600, path)
        yield file
        with ranks.alone(call, path):
            if old is not None:
                _copy_permissions(target, old, file.raw.descriptor)
            synchronize(file.raw.descriptor)
            file.raw.close()
        ranks.agree(call)
        with ranks.alone(call, path):
            if ranks.rank == 0:
                _rename(draft, target)
        ranks.agree(call)
    except BaseException:
        # Every rank tries, since rank 0 may be the one that has died.
        for remove, what in (os.unlink, draft), (os.rmdir, folder):
            with suppress(OSError):
                remove(what or "")
        if file is not None:
            with suppress(OSError):
                file.raw.close()
        raise


def _folder_for(target: str) -> str:
    parent, name = os.path.split(target)
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return os.path.join(parent, f".{name}.partial")


def _prepare(target: str, folder: str) -> os.stat_result | None:
    """Make an empty folder for the draft. Returns the old file's status, if there is one."""
    old = None
    with suppress(FileNotFoundError):
        old = os.stat(target)
        if not stat.S_ISREG(old.st_mode):
            code = errno.EISDIR if stat.S_ISDIR(old.st_mode) else errno.EINVAL
            raise OSError(code, "only an ordinary file can be replaced")
        if not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    try:
        os.mkdir(folder)
    except FileExistsError:
        with _opened(folder, os.O_NOFOLLOW) as descriptor:
            for name in os.listdir(descriptor):
                with suppress(OSError):  # as NFS keeps a file that is still open somewhere
                    os.unlink(name, dir_fd=descriptor)
    return old


def _copy_permissions(target: str, old: os.stat_result, descriptor: int) -> None:
    """Let the same people use the new file, as far as this user and the file system can."""
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
    with suppress(OSError):
        os.removexattr(descriptor, _ACL)  # the folder's default
    with suppress(OSError):
        os.setxattr(descriptor, _ACL, os.getxattr(target, _ACL))
    with suppress(PermissionError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
    with suppress(OSError):
        os.fchown(descriptor, old.st_uid, -1)


def _rename(draft: str, target: str) -> None:
    try:
        os.replace(draft, target)
    except FileNotFoundError:
        text = "the new file is gone; does something else save to this path at the same time?"
        raise OSError(errno.ENOENT, text) from None
    with suppress(OSError):
        os.rmdir(os.path.dirname(draft))
    # A folder may be writable without being readable.
    with suppress(PermissionError), _opened(os.path.dirname(target)) as descriptor:
        synchronize(descriptor)


@contextmanager
def _opened(folder: str, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
