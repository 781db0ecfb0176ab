"""Gives the file layer's errors MPI's classes."""

import errno

from ucomm.errors import Error
from ucomm.MPI._base import constants
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._base.errors import failure
from ucomm.MPI._base.handles import Handle

_CLASSES = {
    errno.ENOENT: constants.ERR_NO_SUCH_FILE,
    errno.EEXIST: constants.ERR_FILE_EXISTS,
    errno.EROFS: constants.ERR_READ_ONLY,
    errno.ENOSPC: constants.ERR_NO_SPACE,
    errno.EDQUOT: constants.ERR_QUOTA,
    errno.EXDEV: constants.ERR_NOT_SAME,
    **dict.fromkeys([errno.EACCES, errno.EPERM], constants.ERR_ACCESS),
    **dict.fromkeys([errno.EBUSY, errno.ETXTBSY], constants.ERR_FILE_IN_USE),
    **dict.fromkeys(
        [errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.ESPIPE],
        constants.ERR_BAD_FILE,
    ),
}


def report_for_file(file: Handle, error: BaseException) -> BaseException:
    """Like `report`, which calls the error handler, but also for an error of the system's."""
    if isinstance(error, OSError) and error.errno and not isinstance(error, Error):
        code = _CLASSES.get(error.errno, constants.ERR_IO)
        error = failure(code, f"{error.strerror}: {error.filename!r}")
        error.__suppress_context__ = True
    return report(file, error)
