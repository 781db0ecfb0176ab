"""How derived datatypes are put together, and taken apart again."""

cimport cython
from cpython.number cimport PyNumber_Index

from ucomm.core.datatype.layout cimport Layout
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.typemap cimport TypeMap

import numpy as np

from ucomm.core.datatype import layout as layouts
from ucomm.MPI._base import constants
from ucomm.MPI._base.attributes import copy_attributes, delete_attributes
from ucomm.MPI._base.errors import failure, whole_number
from ucomm.MPI._datatype import layouts as builders

cdef set LISTS = {
    "blocklengths", "displacements", "sizes", "subsizes", "starts", "gsizes", "distribs", "dargs",
    "psizes"}
cdef set IN_BYTES = {"HVECTOR", "HINDEXED", "HINDEXED_BLOCK", "STRUCT", "RESIZED"}
cdef set DISTANCES = {"stride", "displacements", "lb", "extent"}
cdef dict COMBINERS = {
    name.removeprefix("COMBINER_"): code
    for name, code in vars(constants).items() if name.startswith("COMBINER_")}


@cython.final
cdef class Recipe:
    """The constructor's call that made a datatype: its integer arguments, and its datatypes."""

    cdef readonly str combiner
    cdef readonly dict numbers
    cdef readonly list typemaps

    def __cinit__(self, str combiner, dict numbers, list typemaps):
        self.combiner, self.numbers, self.typemaps = combiner, numbers, typemaps

    def contents(self):
        """The integers and the addresses, in the order of MPI_Type_get_contents."""
        integers, addresses, length = [], [], None
        for name, value in self.numbers.items():
            is_address = self.combiner in IN_BYTES and name in DISTANCES
            (addresses if is_address else integers).extend(value if name in LISTS else [value])
            if name in LISTS:
                length = len(value)
        if length is not None:
            integers.insert(2 if self.combiner == "DARRAY" else 0, length)
        return integers, addresses


cdef Recipe NAMED = Recipe("NAMED", {}, [])


cpdef TypeMap derive(str combiner, list typemaps, dict arguments):
    """Build a datatype from the arguments of the constructor ``Create_<combiner>``."""
    cdef TypeMap member
    cdef Layout built
    cdef dict numbers = {name: parse(combiner, name, value) for name, value in arguments.items()}
    cdef dict lengths = {name: len(value) for name, value in numbers.items() if name in LISTS}
    if combiner == "STRUCT":
        lengths["datatypes"] = len(typemaps)
    if lengths and len(set(lengths.values())) > 1:
        raise ValueError(f"Create_{combiner.lower()}: the sequences differ in length: {lengths}")
    try:
        if combiner == "STRUCT":
            counts, places = numbers.values()
            built = layouts.struct(counts, places, [member.layout for member in typemaps])
            members = list(zip(typemaps, counts))
        else:
            member = typemaps[0]
            built = builders.BUILDERS[combiner](member.layout, **numbers)
            members = [(member, built.nbytes // max(member.size, 1))]
    except (ValueError, OverflowError) as error:
        raise failure(constants.ERR_ARG, f"Create_{combiner.lower()}: {error}") from None
    return TypeMap.__new__(TypeMap, built, members, Recipe(combiner, numbers, typemaps))


cdef object parse(str combiner, str name, value):
    try:
        if name in LISTS:
            items = value.tolist() if isinstance(value, np.ndarray) else value
            return [PyNumber_Index(item) for item in items]
        parsed = value if type(value) is int else whole_number(value)
    except TypeError:
        expected = "a sequence of integers" if name in LISTS else "an integer"
        raise TypeError(
            f"Create_{combiner.lower()}: {name} must be {expected}, not {value!r:.80}") from None
    if name == "count" and parsed < 0:
        raise failure(
            constants.ERR_COUNT, f"Create_{combiner.lower()}: the count {parsed} is negative")
    return parsed


cdef inline TypeMap state_of(Handle datatype, str call):
    return <TypeMap>(datatype._live(call) if datatype._state is None else datatype._state)


cdef inline Recipe recipe_of(Handle datatype, str call):
    return state_of(datatype, call).recipe or NAMED


cdef inline Handle handle_like(Handle model, TypeMap typemap):
    cdef Handle handle = type(model).__new__(type(model))
    handle._state = typemap
    return handle


cdef TypeMap twin_of(TypeMap typemap, recipe):
    cdef TypeMap twin = TypeMap.__new__(TypeMap, typemap.layout, ((typemap, 1),), recipe)
    twin.committed = typemap.committed
    return twin


cdef list ingredients(Handle datatype, Recipe recipe):
    """Each derived one is a new datatype, which can be freed on its own."""
    cdef TypeMap part
    return [
        handle_like(datatype, part if part.base is part else twin_of(part, part.recipe))
        for part in recipe.typemaps]


cdef class Derivable(Handle):
    """The calls of a Datatype that programs make for every type they build."""

    def _derive(self, str combiner, **arguments):
        typemap = self._state or self._live(f"Create_{combiner.lower()}")
        return handle_like(self, derive(combiner, [typemap], arguments))

    def _is_predefined(self):
        return self._state is None or (<TypeMap>self._state).base is self._state

    def Dup(self):
        """Return a duplicate, with the attributes that their keys pass on."""
        cdef TypeMap typemap = state_of(self, "Dup")
        twin = handle_like(self, twin_of(typemap, Recipe("DUP", {}, [typemap])))
        if typemap.attributes:
            copy_attributes(self, twin)
        return twin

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
        cdef Recipe recipe = recipe_of(self, "Get_envelope")
        integers, addresses = recipe.contents()
        return len(integers), len(addresses), 0, len(recipe.typemaps), COMBINERS[recipe.combiner]

    def Get_contents(self):
        """Return the integers, addresses, large counts (none) and datatypes that made the type."""
        cdef Recipe recipe = recipe_of(self, "Get_contents")
        if recipe is NAMED:
            raise failure(
                constants.ERR_TYPE, f"Get_contents: {self._state.name} is not made of other types")
        return *recipe.contents(), [], ingredients(self, recipe)

    def decode(self):
        """Return the type that this was made from, the combiner's name, and its arguments."""
        cdef Recipe recipe = recipe_of(self, "decode")
        if recipe is NAMED:
            return self, "NAMED", {}
        arguments = {
            name: list(value) if name in LISTS else value for name, value in recipe.numbers.items()}
        cdef list datatypes = ingredients(self, recipe)
        if recipe.combiner == "STRUCT":
            arguments["datatypes"], datatypes = datatypes, []
        return datatypes[0] if datatypes else handle_like(self, None), recipe.combiner, arguments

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
        return COMBINERS[recipe_of(self, "combiner").combiner]

    @property
    def extent(self):
        """The bytes from one item to the next."""
        return state_of(self, "extent").extent

    @property
    def is_predefined(self):
        """Whether the type is named, or is a Fortran kind. Those are never freed."""
        return self._is_predefined()
