"""Data representations other than the native one: their layouts in a file, and their transfers."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from ucomm.core.datatype import layout
from ucomm.core.datatype.layout import Layout
from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import as_int, failure, text_of
from ucomm.MPI._datatype import layouts
from ucomm.MPI._datatype.buffer import buffer
from ucomm.MPI._datatype.datatypes import Datatype
from ucomm.MPI._datatype.external32 import EXTERNAL32, Packed, Representation
from ucomm.MPI._datatype.typemap import TypeMap
from ucomm.runtime.io.collective import SharedFile
from ucomm.runtime.io.data import Data, data_of
from ucomm.runtime.io.raw import RawFile
from ucomm.runtime.io.view import View

Conversion = Callable[[buffer, Datatype, int, buffer, int], None]

_BATCH_BYTES = 4 << 20  # that are converted at a time

_by_name: dict[str, Representation | None] = {
    "native": None,
    "internal": None,
    "external32": EXTERNAL32,
}


@dataclass
class _Registered(Representation):
    """A representation that the program's functions define."""

    name: str
    read_fn: Conversion | None
    write_fn: Conversion | None
    extent_fn: Callable[[Datatype], int]

    def size_of_basic(self, basic: TypeMap) -> int:
        size = self._call(lambda: as_int(self.extent_fn(Datatype._of(basic))))
        if size <= 0:
            raise self._failure(f"gives {basic.name} the extent {size}")
        return int(size)

    def convert_basic(self, basic: TypeMap, packed: Packed, to_external: bool) -> Packed:
        function = self.write_fn if to_external else self.read_fn
        given, wanted = (basic.size, self.size_of_basic(basic))[:: 1 if to_external else -1]
        if function is None:
            if given != wanted:
                raise self._failure(f"changes the size of {basic.name}, but has no function for it")
            return packed
        count = packed.size // given
        converted = np.zeros(count * wanted, np.uint8)
        native, stored = map(buffer, (packed, converted) if to_external else (converted, packed))
        self._call(lambda: function(native, Datatype._of(basic), count, stored, 0))
        return converted

    def _call(self, function: Callable[[], Any]) -> Any:
        try:
            return function()
        except Exception as error:
            raise self._failure(f"has a function that raised {error!r}") from error

    def _failure(self, what: str) -> Exception:
        return failure(constants.ERR_CONVERSION, f"the representation {self.name!r} {what}")


def Register_datarep(
    datarep: str,
    read_fn: Conversion | None,
    write_fn: Conversion | None,
    extent_fn: Callable[[Datatype], int],
) -> None:
    """Define a data representation for ``File.Set_view``.

    ``read_fn`` and ``write_fn`` get ``(userbuf, datatype, count, filebuf, position)``; None copies
    the bytes. ``extent_fn`` returns the bytes that a predefined datatype takes in a file.
    """
    name = text_of("Register_datarep: datarep", datarep)
    if not all(map(callable, [extent_fn, *filter(None, [read_fn, write_fn])])):
        raise TypeError("Register_datarep: read_fn, write_fn and extent_fn must be functions")
    if not 0 < len(name) <= constants.MAX_DATAREP_STRING:
        text = f"a name has 1 to {constants.MAX_DATAREP_STRING} characters, not {len(name)}"
        raise failure(constants.ERR_ARG, f"Register_datarep: {text}")
    new = _Registered(name, read_fn, write_fn, extent_fn)
    if _by_name.setdefault(name, new) is not new:
        raise failure(constants.ERR_DUP_DATAREP, f"Register_datarep: {name!r} is defined already")


def representation_named(name: str) -> Representation | None:
    """Return a representation; None for the native one."""
    if name not in _by_name:
        text = f"Set_view: datarep is {name!r}, but must be one of {', '.join(_by_name)}"
        raise failure(constants.ERR_UNSUPPORTED_DATAREP, text)
    return _by_name[name]


def layout_in_file(typemap: TypeMap, representation: Representation | None) -> Layout:
    """Return a datatype's layout in a file. Distances that count items follow the items' size."""
    if representation is None:
        return typemap.layout
    if typemap.base is typemap:
        return layout.run(representation.size_of(typemap))
    members = [layout_in_file(each, representation) for each in typemap.contents.typemaps]
    _, combiner, arguments = Datatype._of(typemap).decode()
    if combiner == "STRUCT":
        return layout.struct(arguments["blocklengths"], arguments["displacements"], members)
    if combiner == "DUP":
        return members[0]
    return layouts.build(combiner, members[0], *arguments.values())


def transfer_converted(
    file: RawFile | SharedFile,
    call: str,
    view: View,
    offset: int,
    data: Data,
    typemap: TypeMap,
    representation: Representation,
    writes: bool,
) -> int:
    """Write or read items in batches, converting each. Returns the bytes of memory that moved."""
    ranks = file.ranks if isinstance(file, SharedFile) else None
    alone = nullcontext() if ranks is None else ranks.alone(call)
    unit = typemap.base or typemap
    with alone:
        native, stored = (unit.size, representation.size_of(unit)) if data.nbytes else (1, 1)
    total, step = data.nbytes // native, max(1, _BATCH_BYTES // max(native, stored))
    batches = -(-total // step)
    if ranks is not None:
        batches = max(ranks.agree("converting", batches))
    done = 0
    for first in range(0, batches * step, step):
        count = min(max(total - first, 0), step)
        with alone:
            if writes:
                packed = data.pack(first * native, count * native)
                packed = representation.convert(unit, packed, to_external=True)
            else:
                packed = np.empty(count * stored, np.uint8)
        move = file.write if writes else file.read
        start = offset + min(first, total) * stored
        count = move(call, view, start, data_of(packed, call, not writes)) // stored
        done += count
        if not writes:
            with alone:
                packed = representation.convert(unit, packed[: count * stored], to_external=False)
                data.unpack(first * native, packed)
    if ranks is not None:
        ranks.agree("converting")
    return done * native
