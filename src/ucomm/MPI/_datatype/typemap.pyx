"""The states behind MPI.Datatype and MPI.Op, and the building of derived datatypes."""

cimport cython
from cpython.number cimport PyNumber_Index
from libc.stdint cimport int64_t

from ucomm.core.datatype.layout cimport Layout
from ucomm.core.datatype.reduction cimport op_suits
from ucomm.MPI._base.handles cimport Handle

import numpy as np

from ucomm.core.datatype.layout import struct as struct_layout
from ucomm.MPI._base import constants
from ucomm.MPI._base.attributes import copy_attributes, delete_attributes
from ucomm.MPI._base.errors import as_int, failure
from ucomm.MPI._base.handles import constant_named
from ucomm.MPI._datatype import layouts


# The states, which the compiled calls read directly

@cython.final
cdef class TypeMap:
    """A datatype's layout in memory, and the types of its elements. A named one is predefined."""

    def __cinit__(self, Layout layout not None, members=(), contents=None, name="", int dtype=-1):
        cdef TypeMap member
        cdef int64_t count
        self.layout = layout
        self.size = layout.nbytes
        self.extent = layout.extent
        self.true_low, self.true_high = layout.true_bounds
        self.dense = layout.node == NULL and self.extent == self.size
        self.contents = contents
        self.name = name
        self.committed = bool(name)
        self.attributes = {}
        self.members = tuple([
            (member, count) for member, count in members if count and member.size])
        self.dtype = dtype
        self.elements = 0 if self.members or not self.size else 1
        for member, count in self.members:
            self.elements += member.elements * count
        if name:
            self.base = self
        elif members:
            inherit(self, [member for member, _ in self.members or members])

    def elements_in(self, int64_t nbytes):
        """How many elements the first packed bytes hold; -1 if they end within one."""
        cdef TypeMap member
        cdef int64_t found, taken, count
        if nbytes == 0 or self.size == 0:
            return -1 if nbytes else 0
        found, nbytes = nbytes // self.size * self.elements, nbytes % self.size
        for member, count in self.members:
            taken = min(nbytes, count * member.size)
            count = member.elements_in(taken)
            if count < 0:
                return -1
            found, nbytes = found + count, nbytes - taken
        return -1 if nbytes else found

    def bytes_of(self, int64_t elements):
        """How many packed bytes that many elements take."""
        cdef TypeMap member
        cdef int64_t taken, count
        if self.size == 0:
            return 0
        nbytes, elements = <object>(elements // self.elements) * self.size, elements % self.elements
        for member, count in self.members:
            taken = min(elements, count * member.elements)
            nbytes, elements = nbytes + member.bytes_of(taken), elements - taken
        return nbytes


cdef inherit(TypeMap typemap, list members):
    """Give a derived type its members' dtype and base type, where all have the same."""
    cdef TypeMap member, first = members[0]
    typemap.dtype, typemap.base = first.dtype, first.base
    for member in members:
        if member.dtype != first.dtype:
            typemap.dtype = -1
        if member.base is not first.base:
            typemap.base = None


@cython.final
cdef class OpState:
    """A reduction operation."""

    def __cinit__(self, function, bint commutative, str name="", int code=-1):
        self.function = function
        self.commutative = commutative
        self.name = name
        self.code = code

    def has_kernel(self, TypeMap typemap not None):
        """Whether the engine has a kernel for this operation on a datatype."""
        return op_suits(self.code, typemap.dtype)


cpdef TypeMap typemap_of(datatype, str call):
    """The state of an argument that must be a Datatype, and not null."""
    if isinstance(datatype, Handle) and type((<Handle>datatype)._state) is TypeMap:
        return <TypeMap>(<Handle>datatype)._state
    return type(constant_named("DATATYPE_NULL"))._state_of(datatype, call)  # which raises


# Derived datatypes, which keep their constructors' arguments for ``Get_contents``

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
    cdef dict numbers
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
            built = struct_layout(counts, offsets, [member.layout for member in typemaps])
            members = list(zip(typemaps, counts))
        else:
            member = typemaps[0]
            built = layouts.build(combiner, member.layout, *numbers.values())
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


# The methods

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
