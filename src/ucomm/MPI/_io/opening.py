"""Opens and closes the state of an MPI.File, and follows its amode and hints."""

import os
from contextlib import suppress
from typing import Any

from ucomm.collectives.tasks.team import Team
from ucomm.errors import MismatchError
from ucomm.MPI._base import constants
from ucomm.MPI._base.constants import MODE_CREATE, MODE_EXCL, MODE_RDONLY, MODE_RDWR, MODE_WRONLY
from ucomm.MPI._base.errors import as_int, failure
from ucomm.MPI._base.info import Info, hints_of
from ucomm.MPI._datatype.predefined import TYPEMAPS
from ucomm.MPI._io.calls import FileState
from ucomm.runtime.io.agreement import Ranks
from ucomm.runtime.io.collective import SharedFile
from ucomm.runtime.io.opening import open_shared
from ucomm.runtime.io.pointer import SharedPointer
from ucomm.runtime.io.view import View

_OPEN = "File.Open"
_ACCESS = {MODE_RDONLY: os.O_RDONLY, MODE_WRONLY: os.O_WRONLY, MODE_RDWR: os.O_RDWR}
_ALL_MODES = 2 * constants.MODE_SEQUENTIAL - 1
_MOST_WINDOW_BYTES = 1 << 30
_BYTE = TYPEMAPS["BYTE"]
_ALL_BYTES = View(_BYTE.layout, 0, True)


def open_file(team: Team, filename: Any, amode: int, info: Info) -> FileState:
    """Open a file on the ranks of a team."""
    with Ranks(team) as ranks:
        with ranks.alone(_OPEN):
            path, amode, hints = os.fsdecode(filename), as_int(amode), hints_of(info, _OPEN)
            flags = _flags_of(amode)
        amodes, all_hints = zip(*ranks.share(_OPEN, (amode, hints)), strict=True)
        if len(set(amodes)) > 1:
            raise MismatchError(f"{_OPEN}: the ranks passed different amodes: {amodes}")
        mode = _number(hints, "file_perm", 8, 0o7777)
        opened = open_shared(ranks, _OPEN, path, flags, 0o666 if mode is None else mode)
        pointer = SharedPointer(team)
    state = FileState(SharedFile(Ranks(pointer.team), opened.raw, opened.is_local), pointer, amode)
    state.view, state.etype_bytes, state.described = _ALL_BYTES, 1, (_BYTE, _BYTE, "native")
    state.doomed = os.path.abspath(path) if amode & constants.MODE_DELETE_ON_CLOSE else None
    state.hints = {"filename": path, "cb_nodes": str(state.file.aggregators)}
    apply_hints(state, hints, all_hints[0])
    if amode & constants.MODE_APPEND:
        with state.file.ranks as ranks:
            with ranks.alone(_OPEN):
                if ranks.rank == 0:
                    state.pointer = state.file.raw.size()
                    pointer.swap(_OPEN, state.pointer)
            state.pointer = ranks.agree(_OPEN, state.pointer)[0]
    return state


def close_file(state: FileState, ranks: Ranks) -> None:
    """Close a file, and delete it if its amode says so, even where a rank has failed."""
    raw = state.file.raw
    try:
        try:
            with ranks.alone("Close", raw.path):
                raw.close()
            with ranks.alone("Close"):
                state.raise_unreported()
                if state.split is not None:
                    raise failure(constants.ERR_IO, f"Close: {state.split[0]} was not called")
            ranks.agree("Close")
        except BaseException:
            with suppress(OSError):
                _delete(state, ranks)
            raise
        if state.doomed is not None:
            with ranks.alone("Close", raw.path):
                _delete(state, ranks)
            ranks.agree("Close")
    finally:
        state.shared_pointer.free()


def apply_hints(state: FileState, own: dict[str, str], first: dict[str, str]) -> None:
    """Keep this rank's hints, and follow rank 0's. One that makes no sense is ignored."""
    file, kept = state.file, state.hints
    nodes = _number(first, "cb_nodes", 10, file.ranks.size) or int(kept["cb_nodes"])
    buffering = first.get("collective_buffering", "").lower()
    if buffering not in ("true", "false", "automatic"):
        buffering = kept.get("collective_buffering", "automatic")
    file.aggregators, file.always_gathers = nodes * (buffering != "false"), buffering == "true"
    file.window_bytes = (
        _number(first, "cb_buffer_size", 10, _MOST_WINDOW_BYTES) or file.window_bytes
    )
    kept.update(
        own,
        filename=file.raw.path,
        cb_nodes=str(nodes),
        cb_buffer_size=str(file.window_bytes),
        collective_buffering=buffering,
    )


def _number(hints: dict[str, str], key: str, base: int, most: int) -> int | None:
    """Return a hint that is a natural number, but no more than ``most``."""
    with suppress(ValueError):
        if key in hints and (number := int(hints[key], base)) >= 0:
            return min(number, most)
    return None


def _delete(state: FileState, ranks: Ranks) -> None:
    if state.doomed is not None and ranks.rank == 0:
        os.unlink(state.doomed)


def _flags_of(amode: int) -> int:
    """Return the flags of ``os.open``."""
    access = amode & (MODE_RDONLY | MODE_WRONLY | MODE_RDWR)
    if amode & ~_ALL_MODES:
        flaw = "has bits that are none of a file's MODE constants"
    elif access not in _ACCESS:
        flaw = "needs exactly one of MODE_RDONLY, MODE_WRONLY and MODE_RDWR"
    elif access == MODE_RDONLY and amode & (MODE_CREATE | MODE_EXCL):
        flaw = "cannot have MODE_CREATE or MODE_EXCL with MODE_RDONLY"
    elif access == MODE_RDWR and amode & constants.MODE_SEQUENTIAL:
        flaw = "cannot have MODE_SEQUENTIAL with MODE_RDWR"
    elif amode & MODE_CREATE:
        return _ACCESS[access] | os.O_CREAT | (os.O_EXCL if amode & MODE_EXCL else 0)
    else:
        return _ACCESS[access]
    raise failure(constants.ERR_AMODE, f"{_OPEN}: the amode {amode} {flaw}")
