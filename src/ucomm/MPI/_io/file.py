"""MPI.File: all but its reads and writes, which its base class has."""

import functools
import os
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, ParamSpec, Self, TypeVar

from ucomm.core.datatype.layout import Layout
from ucomm.errors import MismatchError
from ucomm.MPI._base import constants
from ucomm.MPI._base.comm_state import collective
from ucomm.MPI._base.constants import ERR_ARG, ERR_TYPE, MODE_RDONLY, SEEK_SET
from ucomm.MPI._base.errhandlers import Errhandler, ErrhandlerState, ErrorHandling, handler_of
from ucomm.MPI._base.errors import as_int, failure, text_of
from ucomm.MPI._base.info import INFO_NULL, Info, hints_of
from ucomm.MPI._comm.classes import Intracomm
from ucomm.MPI._comm.group import Group
from ucomm.MPI._datatype.datatypes import Datatype
from ucomm.MPI._datatype.named import BYTE
from ucomm.MPI._datatype.typemap import TypeMap, typemap_of
from ucomm.MPI._io import opening
from ucomm.MPI._io.calls import FileOps, FileState, live_state
from ucomm.MPI._io.datareps import layout_in_file, representation_named
from ucomm.MPI._io.failures import report_for_file
from ucomm.runtime.io.agreement import Ranks
from ucomm.runtime.io.opening import synchronize
from ucomm.runtime.io.raw import file_error
from ucomm.runtime.io.view import LAST_POSITION, View
from ucomm.runtime.team_calls import group_of

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _reported(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a method so that its errors go to the file's error handler, or to FILE_NULL's."""

    @functools.wraps(method)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            raised = report_for_file(args[0] if isinstance(args[0], File) else FILE_NULL, error)
            raise raised from raised.__cause__

    return wrapper


class File(FileOps, ErrorHandling):
    """A file that the ranks of a communicator have opened together."""

    __slots__ = ()
    _null_errhandler: ClassVar[ErrhandlerState | None] = None

    def _together(self, call: str) -> tuple[FileState, Ranks]:
        """Begin a collective call, which follows the nonblocking accesses so far."""
        state = live_state(self, call)
        state.drain(True)
        return state, state.file.ranks

    # Opening and closing

    @classmethod
    @collective
    @_reported
    def Open(
        cls, comm: Intracomm, filename: Path, amode: int = MODE_RDONLY, info: Info = INFO_NULL
    ) -> Self:
        """Open a file on all ranks. Errors go to the error handler of FILE_NULL."""
        if not isinstance(comm, Intracomm):
            raise TypeError(f"File.Open: expected MPI.Intracomm, not {type(comm).__name__}")
        state = opening.open_file(comm._unrevoked("File.Open").team, filename, amode, info)
        state.errhandler = handler_of(FILE_NULL)
        return cls._of(state)

    def Close(self) -> None:
        """Close the file on all ranks. The handle becomes null even if this raises."""
        was_open = self._state
        try:
            self._close()
        finally:
            if was_open is not None and was_open.file.raw.descriptor < 0:
                self._clear()

    @_reported
    def _close(self) -> None:
        state, ranks = self._together("Close")
        with ranks:
            opening.close_file(state, ranks)

    def free(self) -> None:
        """Close the file, unless the handle is null."""
        if self:
            self.Close()

    @classmethod
    @_reported
    def Delete(cls, filename: Path, info: Info = INFO_NULL) -> None:
        """Delete a file. Only one rank calls this."""
        hints_of(info, "File.Delete")
        try:
            os.unlink(filename)
        except OSError as error:
            raise file_error("File.Delete", error.errno or 0, os.fsdecode(filename)) from None

    # Size and consistency

    @_reported
    def Get_size(self) -> int:
        """Return the size in bytes."""
        return live_state(self, "Get_size").file.raw.size()

    size = property(Get_size)

    def Set_size(self, size: int) -> None:
        """Cut or lengthen the file, on all ranks together. The pointers stay where they are."""
        self._resize("Set_size", size, os.ftruncate)

    def Preallocate(self, size: int) -> None:
        """Reserve disk space for the first bytes, on all ranks together. No data is lost."""
        self._resize("Preallocate", size, _allocate)

    @_reported
    def _resize(self, call: str, size: int, change: Callable[[int, int], None]) -> None:
        state, ranks = self._together(call)
        with ranks:
            with ranks.alone(call):
                state.require_mode(call, True, True)
                if not 0 <= (size := as_int(size)) <= LAST_POSITION:
                    raise failure(ERR_ARG, f"{call}: no file has the size {size}")
            _agree_on(ranks, call, "size", size)
            with ranks.alone(call, state.file.raw.path):
                if ranks.rank == 0:
                    change(state.file.raw.descriptor, size)
            ranks.agree(call)

    @_reported
    def Sync(self) -> None:
        """Wait until all ranks' writes are on the disk."""
        state, ranks = self._together("Sync")
        with ranks:
            with ranks.alone("Sync"):
                state.raise_unreported()
            with ranks.alone("Sync", state.file.raw.path):
                if not state.amode & MODE_RDONLY:
                    synchronize(state.file.raw.descriptor)
            ranks.agree("Sync")

    @_reported
    def Set_atomicity(self, flag: bool) -> None:
        """Say, on all ranks together, whether each access is to happen as a whole."""
        state, ranks = self._together("Set_atomicity")
        with ranks:
            with ranks.alone("Set_atomicity"):
                flag = bool(flag)
            _agree_on(ranks, "Set_atomicity", "flag", flag)
            state.atomic = flag

    @_reported
    def Get_atomicity(self) -> bool:
        """Say whether the file is in atomic mode."""
        return live_state(self, "Get_atomicity").atomic

    atomicity = property(Get_atomicity, Set_atomicity)

    # What it is

    @_reported
    def Get_amode(self) -> int:
        """Return the MODE constants that it was opened with."""
        return live_state(self, "Get_amode").amode

    amode = property(Get_amode)

    @_reported
    def Get_group(self) -> Group:
        """Return the group of its ranks."""
        return Group._over(group_of(live_state(self, "Get_group").file.ranks.team))

    group = property(Get_group)

    @property
    @_reported
    def group_size(self) -> int:
        """The number of its ranks."""
        return live_state(self, "group_size").file.ranks.size

    @property
    @_reported
    def group_rank(self) -> int:
        """The caller's rank in it."""
        return live_state(self, "group_rank").file.ranks.rank

    @_reported
    def Get_info(self) -> Info:
        """Return the hints that it was given, and the values of those that ucomm follows."""
        return Info.Create(live_state(self, "Get_info").hints)

    @_reported
    def Set_info(self, info: Info) -> None:
        """Add hints, on all ranks together."""
        state, ranks = self._together("Set_info")
        with ranks:
            with ranks.alone("Set_info"):
                hints = hints_of(info, "Set_info")
            opening.apply_hints(state, hints, ranks.share("Set_info", hints)[0])

    info = property(Get_info, Set_info)

    # Views

    @_reported
    def Set_view(
        self,
        disp: int = 0,
        etype: Datatype = BYTE,
        filetype: Datatype | None = None,
        datarep: str = "native",
        info: Info = INFO_NULL,
    ) -> None:
        """Choose this rank's part of the file, on all ranks together, and set the pointers to 0.

        The part is what ``filetype`` covers, repeated without end from the byte ``disp``.
        """
        call = "Set_view"
        state, ranks = self._together(call)
        with ranks:
            with ranks.alone(call):
                hints, origin = hints_of(info, call), _displacement(state, disp)
                name = "native" if datarep is None else text_of(f"{call}: datarep", datarep)
                representation = representation_named(name)
                types = [
                    _committed(each) for each in (etype, etype if filetype is None else filetype)
                ]
                unit, tile = (layout_in_file(each, representation) for each in types)
                view = _view_of(state, unit.nbytes, tile, origin or 0)
            _agree_on(ranks, call, "datarep", zlib.crc32(name.encode()), name)
            with ranks.alone(call):
                old = 0 if ranks.rank else state.shared_pointer.swap(call, 0)
            old, has_hints = divmod(ranks.agree(call, 2 * old + bool(hints))[0], 2)
            if origin is None:
                view = View(tile, state.view.position_of(state.offset_at(call, old, 0)), True)
            state.view, state.etype_bytes, state.pointer = view, unit.nbytes, 0
            state.representation, state.described = representation, (types[0], types[1], name)
            if hints or has_hints:
                opening.apply_hints(state, hints, ranks.share(call, hints)[0] if has_hints else {})

    @_reported
    def Get_view(self) -> tuple[int, Datatype, Datatype, str]:
        """Return the arguments of ``Set_view``. Derived datatypes are new, to be freed."""
        state = live_state(self, "Get_view")
        *typemaps, name = state.described
        etype, filetype = (
            each if each.is_predefined else each.Dup().Commit()
            for each in map(Datatype._of, typemaps)
        )
        return state.view.origin, etype, filetype, name

    @_reported
    def Get_type_extent(self, datatype: Datatype) -> int:
        """Return the extent that a datatype has in the view's representation."""
        state = live_state(self, "Get_type_extent")
        typemap = typemap_of(datatype, "Get_type_extent")
        return layout_in_file(typemap, state.representation).extent

    @_reported
    def Get_byte_offset(self, offset: int) -> int:
        """Return where in the file an offset of the view lies."""
        state = live_state(self, "Get_byte_offset")
        start = state.offset_at("Get_byte_offset", as_int(offset), min(state.view.nbytes, 1))
        return state.view.position_of(start)

    # Pointers

    @_reported
    def Seek(self, offset: int, whence: int = SEEK_SET) -> None:
        """Set this rank's pointer, in etypes from the view's start, the pointer or the end."""
        state = live_state(self, "Seek")
        state.pointer = _sought(state, "Seek", offset, whence, lambda: state.pointer)

    @_reported
    def Get_position(self) -> int:
        """Return this rank's pointer, in etypes."""
        state = live_state(self, "Get_position")
        state.require_mode("Get_position", False, True)
        return state.pointer

    @_reported
    def Seek_shared(self, offset: int, whence: int = SEEK_SET) -> None:
        """Like ``Seek``, for the shared pointer, on all ranks together."""
        call = "Seek_shared"
        state, ranks = self._together(call)
        with ranks:
            pointer = state.shared_pointer
            with ranks.alone(call):
                sought = as_int(offset), as_int(whence)
            _agree_on(ranks, call, "offset and whence", zlib.crc32(b"%d %d" % sought), sought)
            with ranks.alone(call):
                if ranks.rank == 0:
                    pointer.swap(call, _sought(state, call, *sought, lambda: pointer.add(call, 0)))
            ranks.agree(call)

    @_reported
    def Get_position_shared(self) -> int:
        """Return the shared pointer, in etypes."""
        state = live_state(self, "Get_position_shared")
        return state.shared_pointer.add("Get_position_shared", 0)

    # Error handlers. That of FILE_NULL serves Open and Delete, and new files start with it.

    def Get_errhandler(self) -> Errhandler:
        """Return the error handler."""
        return Errhandler._of(handler_of(self))

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        """Set the error handler. That of FILE_NULL is the one that new files get."""
        if self:
            super().Set_errhandler(errhandler)
        else:
            File._null_errhandler = Errhandler._state_of(errhandler, "Set_errhandler")

    def Call_errhandler(self, errorcode: int) -> None:
        """Call the error handler. This raises nothing."""
        self._call_errhandler(errorcode)


def _allocate(descriptor: int, size: int) -> None:
    if size:
        os.posix_fallocate(descriptor, 0, size)


def _agree_on(ranks: Ranks, call: str, what: str, number: int, shown: Any = None) -> None:
    """Wait for all ranks, which must have the same number; it may stand for ``shown``."""
    for rank, theirs in enumerate(ranks.agree(call, number)):
        if theirs != number:
            own = number if shown is None else shown
            raise MismatchError(
                f"{call}: rank {ranks.rank} passed {own!r} as {what}, but rank {rank} did not"
            )


def _committed(datatype: Datatype) -> TypeMap:
    typemap = typemap_of(datatype, "Set_view")
    if not typemap.committed:
        raise failure(ERR_TYPE, "Set_view: a datatype has been freed, or still needs Commit()")
    return typemap


def _displacement(state: FileState, disp: int) -> int | None:
    """Return a view's first byte; None for where the shared pointer is."""
    is_sequential = bool(state.amode & constants.MODE_SEQUENTIAL)
    if ((disp := as_int(disp)) == constants.DISPLACEMENT_CURRENT) != is_sequential:
        text = "disp must be DISPLACEMENT_CURRENT if the file has MODE_SEQUENTIAL, and only then"
        raise failure(ERR_ARG, f"Set_view: {text}")
    if disp < 0 and not is_sequential:
        raise failure(ERR_ARG, f"Set_view: the displacement {disp} is negative")
    return None if is_sequential else disp


def _view_of(state: FileState, etype_bytes: int, tile: Layout, disp: int) -> View:
    if etype_bytes == 0 or tile.nbytes % etype_bytes:
        text = f"the filetype's {tile.nbytes} bytes are no whole number of etypes of {etype_bytes}"
        raise failure(ERR_TYPE, f"Set_view: {text}")
    try:
        view = View(tile, disp, True)
    except (ValueError, OverflowError) as error:
        raise failure(ERR_ARG, f"Set_view: {error}") from None
    if view.ascending_bytes < tile.nbytes and not state.amode & MODE_RDONLY:
        text = "the filetype's blocks overlap or go backwards, which only MODE_RDONLY allows"
        raise failure(ERR_TYPE, f"Set_view: {text}; sort them, and reorder the buffer instead")
    return view


def _sought(
    state: FileState, call: str, offset: int, whence: int, current: Callable[[], int]
) -> int:
    """Return where a seek leads."""
    state.require_mode(call, False, True)
    if whence == constants.SEEK_END:
        nbytes = state.view.offset_of(state.file.raw.size(), 0, state.view.nbytes)
        start = -(-nbytes // state.etype_bytes)
    elif whence in (SEEK_SET, constants.SEEK_CUR):
        start = 0 if whence == SEEK_SET else current()
    else:
        raise failure(ERR_ARG, f"{call}: whence must be MPI's SEEK_SET, SEEK_CUR or SEEK_END")
    if not 0 <= (target := start + as_int(offset)) <= LAST_POSITION:
        raise failure(ERR_ARG, f"{call}: no view has the offset {target}")
    return target


FILE_NULL = File._constant("FILE_NULL", None)
