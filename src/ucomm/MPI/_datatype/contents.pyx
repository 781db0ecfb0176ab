"""Builds derived datatypes, and keeps their constructors' arguments for ``Get_contents``."""

cimport cython
from cpython.number cimport PyNumber_Index

from ucomm.core.datatype.layout cimport Layout
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.typemap cimport TypeMap

import numpy as np

from ucomm.core.datatype import layout
from ucomm.MPI._base import constants
from ucomm.MPI._base.attributes import copy_attributes, delete_attributes
from ucomm.MPI._base.errors import as_int, failure
from ucomm.MPI._datatype import layouts

cdef set SEQUENCES = {
    "blocklengths", "displacements", "sizes", "subsizes", "starts", "gsizes", "distribs", "dargs",
    "psizes"}
cdef set COMBINERS_IN_BYTES = {"HVECTOR", "HINDEXED", "HINDEXED_BLOCK", "STRUCT", "RESIZED"}
cdef set ADDRESS_ARGUMENTS = {"stride", "displacements", "lb", "extent"}
cdef dict COMBINERS = {
    name.removeprefix("COMBINER_"): code
    for name, code in vars(constants).items() if name.startswith("COMBINER_")}


@cython.final
cdef class TypeContents:
    """The arguments of the call that made a datatype: its integers and its datatypes."""

    cdef readonly str combiner
    cdef readonly dict numbers
    cdef readonly list typemaps

    def __cinit__(self, str combiner, dict numbers, list typemaps):
        self.combiner, self.numbers, self.typemaps = combiner, numbers, typemaps

    def flatten(self):
        """Return the integers and the addresses, in the order of MPI_Type_get_contents."""
        integers, addresses, length = [], [], None
        for name, value in self.numbers.items():
            is_address = self.combiner in COMBINERS_IN_BYTES and name in ADDRESS_ARGUMENTS
            (addresses if is_address else integers).extend(value if name in SEQUENCES else [value])
            if name in SEQUENCES:
                length = len(value)
        if length is not None:
            integers.insert(2 if self.combiner == "DARRAY" else 0, length)
        return integers, addresses


cdef TypeContents NAMED = TypeContents("NAMED", {}, [])


cpdef TypeMap derive(str combiner, list typemaps, dict arguments):
    """Build a datatype from the arguments of the constructor ``Create_<combiner>``."""
    cdef TypeMap member
    cdef Layout built
    cdef dict numbers = {
        name: parse_argument(combiner, name, value) for name, value in arguments.items()}
    cdef dict lengths = {name: len(value) for name, value in numbers.items() if name in SEQUENCES}
    if combiner == "STRUCT":
        lengths["datatypes"] = len(typemaps)
    if lengths and len(set(lengths.values())) > 1:
        raise ValueError(f"Create_{combiner.lower()}: the sequences differ in length: {lengths}")
    try:
        if combiner == "STRUCT":
            counts, offsets = numbers.values()
            built = layout.struct(counts, offsets, [member.layout for member in typemaps])
            members = list(zip(typemaps, counts))
        else:
            member = typemaps[0]
            built = layouts.BUILDERS[combiner](member.layout, **numbers)
            members = [(member, built.nbytes // max(member.size, 1))]
    except (ValueError, OverflowError) as error:
        raise failure(constants.ERR_ARG, f"Create_{combiner.lower()}: {error}") from None
    return TypeMap.__new__(TypeMap, built, members, TypeContents(combiner, numbers, typemaps))


cdef object parse_argument(str combiner, str name, value):
    """Return a constructor's argument as an int, or as a list of ints."""
    try:
        if name in SEQUENCES:
            items = value.tolist() if isinstance(value, np.ndarray) else value
            return [PyNumber_Index(item) for item in items]
        parsed = value if type(value) is int else as_int(value)
    except TypeError:
        expected = "a sequence of integers" if name in SEQUENCES else "an integer"
        raise TypeError(
            f"Create_{combiner.lower()}: {name} must be {expected}, not {value!r:.80}") from None
    if name == "count" and parsed < 0:
        raise failure(
            constants.ERR_COUNT, f"Create_{combiner.lower()}: the count {parsed} is negative")
    return parsed


cdef inline TypeMap state_of(Handle datatype, str call):
    return <TypeMap>(datatype._live(call) if datatype._state is None else datatype._state)


cdef inline TypeContents contents_of(Handle datatype, str call):
    return state_of(datatype, call).contents or NAMED


cdef inline Handle handle_like(Handle model, TypeMap typemap):
    cdef Handle handle = type(model).__new__(type(model))
    handle._state = typemap
    return handle


cdef TypeMap duplicate_of(TypeMap typemap, contents):
    cdef TypeMap copy = TypeMap.__new__(TypeMap, typemap.layout, ((typemap, 1),), contents)
    copy.committed = typemap.committed
    return copy


cdef list member_types(Handle datatype, TypeContents contents):
    """Return handles on the types that one is made of. Each derived one is a new duplicate.

    As MPI requires, the caller can free those without harm to the originals.
    """
    cdef TypeMap each
    return [
        handle_like(datatype, each if each.base is each else duplicate_of(each, each.contents))
        for each in contents.typemaps]


cdef class DatatypeBase(Handle):
    """The methods of Datatype that are compiled, since programs call them for every new type."""

    def _derive(self, str combiner, **arguments):
        typemap = self._state or self._live(f"Create_{combiner.lower()}")
        return handle_like(self, derive(combiner, [typemap], arguments))

    def _is_predefined(self):
        return self._state is None or (<TypeMap>self._state).base is self._state

    def Dup(self):
        """Return a duplicate, with the attributes that their keys pass on."""
        cdef TypeMap typemap = state_of(self, "Dup")
        copy = handle_like(self, duplicate_of(typemap, TypeContents("DUP", {}, [typemap])))
        if typemap.attributes:
            copy_attributes(self, copy)
        return copy

    Create_dup = Dup

    def Free(self):
        """Free a derived type. Calls that are under way, and types made from it, are unharmed."""
        cdef TypeMap typemap = state_of(self, "Free")
        if typemap.base is typemap:
            raise failure(constants.ERR_TYPE, f"Free: {typemap.name} is predefined, so it stays")
        if typemap.attributes:
            delete_attributes(self)
        typemap.committed = False
        self._clear()

    def Get_envelope(self):
        """Return the lengths of the four lists of ``Get_contents``, and the combiner."""
        cdef TypeContents contents = contents_of(self, "Get_envelope")
        integers, addresses = contents.flatten()
        combiner = COMBINERS[contents.combiner]
        return len(integers), len(addresses), 0, len(contents.typemaps), combiner

    def Get_contents(self):
        """Return the integers, addresses, large counts (none) and datatypes that made the type."""
        cdef TypeContents contents = contents_of(self, "Get_contents")
        if contents is NAMED:
            raise failure(
                constants.ERR_TYPE, f"Get_contents: {self._state.name} is not made of other types")
        return *contents.flatten(), [], member_types(self, contents)

    def decode(self):
        """Return the type that this was made from, the combiner's name, and its arguments."""
        cdef TypeContents contents = contents_of(self, "decode")
        if contents is NAMED:
            return self, "NAMED", {}
        arguments = {
            name: list(value) if name in SEQUENCES else value
            for name, value in contents.numbers.items()}
        cdef list datatypes = member_types(self, contents)
        if contents.combiner == "STRUCT":
            arguments["datatypes"], datatypes = datatypes, []
        return datatypes[0] if datatypes else handle_like(self, None), contents.combiner, arguments

    @property
    def envelope(self):
        """What ``Get_envelope`` returns."""
        return self.Get_envelope()

    @property
    def contents(self):
        """What ``Get_contents`` returns."""
        return self.Get_contents()

    @property
    def combiner(self):
        """The COMBINER constant of the call that made the type."""
        return COMBINERS[contents_of(self, "combiner").combiner]

    @property
    def extent(self):
        """The bytes from one item to the next."""
        return state_of(self, "extent").extent

    @property
    def is_predefined(self):
        """Whether the type is named, or is a Fortran kind. Those are never freed."""
        return self._is_predefined()
