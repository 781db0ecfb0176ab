"""The base class of MPI's objects. Each is a handle on a state that its copies share.

A class that has a null constant is the head of a family, such as Comm with its subclasses.
"""

import copyreg
import itertools
import sys

from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure

cdef dict by_name = {}
cdef dict names = {}  # by the id of a constant
cdef dict by_state = {}  # constants other than null, by the id of their state
cdef dict nulls = {}  # by family

# A state gets a number only when asked for one, and is then kept until it is freed.
cdef dict numbers = {}  # by the id of a state
cdef dict numbered = {}  # the class and the state, by number
cdef object new_numbers = itertools.count(1)

cdef dict ERROR_NAMES = {"Datatype": "ERR_TYPE", "Message": "ERR_REQUEST"}


cdef class Handle:
    """A handle on an MPI object. It is false when null, and equal to its copies."""

    def __cinit__(self, other=None, *, comm=None):
        if other is None:
            other = comm
        if other is not None:
            family = family_of(type(self))
            if not isinstance(other, family):
                raise TypeError(f"expected a {family.__name__}, not {type(other).__name__}")
            self._state = (<Handle>other)._state

    @classmethod
    def _of(cls, state):
        """Return a new handle on a state; with None, a null one."""
        cdef Handle handle = cls.__new__(cls)
        handle._state = state
        return handle

    @classmethod
    def _constant(cls, str name, state):
        """Return a predefined handle. With None for its state, ``cls`` becomes a family's head."""
        handle = by_name[name] = cls._of(state)
        names[id(handle)] = name
        if state is None:
            nulls[cls] = handle
        else:
            by_state.setdefault(id(state), handle)
        return handle

    @classmethod
    def _state_of(cls, handle, str call):
        """The state of an argument that must be a handle of this class, and not null."""
        if not isinstance(handle, cls):
            raise TypeError(f"{call}: expected MPI.{cls.__name__}, not {type(handle).__name__}")
        return handle._live(call)

    def _live(self, str call):
        """The state; an error of the family's class if the handle is null."""
        if self._state is not None:
            return self._state
        family = family_of(type(self))
        null = names[id(nulls[family])]
        raise failure(
            error_class(family), f"{call}: the {family.__name__} is {null}; was it freed?"
        )

    def _freeable(self, str call):
        """The state; an error if it is null or predefined."""
        state = self._live(call)
        if id(state) in by_state:
            name = names[id(by_state[id(state)])]
            raise failure(
                error_class(family_of(type(self))), f"{call}: {name} is predefined, so it stays"
            )
        return state

    def _is_predefined(self):
        """Whether the handle is null, or refers to a constant's state."""
        return self._state is None or id(self._state) in by_state

    def _clear(self):
        """Make this handle null, unless it is a constant, and release the state's number."""
        if numbers and id(self._state) in numbers and id(self._state) not in by_state:
            del numbered[numbers.pop(id(self._state))]
        if id(self) not in names:
            self._state = None

    def free(self):
        """Free the object, unless it is null or predefined."""
        if self._is_predefined():
            self._clear()
        else:
            self.Free()

    @property
    def handle(self):
        """A number that stands for the object in this process. It is not a C library's handle."""
        return self.toint()

    def toint(self):
        """Return the number that stands for the object in this process."""
        if self._state is None:
            return 0
        if id(self._state) not in numbers:
            number = next(new_numbers)
            numbered[number] = type(self), self._state
            numbers.setdefault(id(self._state), number)
        return numbers[id(self._state)]

    def py2f(self):
        """Return the same number as ``toint``. Fortran code cannot use it."""
        return self.toint()

    @classmethod
    def fromint(cls, Py_ssize_t arg, /):
        """Return a handle on the object that has this number."""
        family = family_of(cls)
        if arg == 0:
            return cls._of(None)
        kind, state = numbered.get(arg, (Handle, None))
        if not issubclass(kind, family):
            raise failure(
                error_class(family),
                f"{arg} is not the number of a {family.__name__} of ucomm.MPI; handles from C or "
                "Fortran code belong to another MPI library",
            )
        own_bases = [base for base in kind.__mro__ if base.__module__.startswith("ucomm.MPI")]
        return own_bases[0]._of(state)  # rather than a program's subclass

    @classmethod
    def fromhandle(cls, handle):
        """Return a handle on the object whose ``handle`` this is."""
        return cls.fromint(handle)

    @classmethod
    def f2py(cls, arg):
        """Return a handle on the object whose ``py2f()`` this is."""
        return cls.fromint(arg)

    def __bool__(self):
        return self._state is not None

    def __eq__(self, other):
        if not isinstance(other, Handle):
            return NotImplemented
        if self._state is not (<Handle>other)._state:
            return False
        return self._state is not None or family_of(type(self)) is family_of(type(other))

    def __reduce__(self):
        if id(self) in names:
            return constant_named, (names[id(self)],)
        if self._state is None:
            original = nulls[family_of(type(self))]
        else:
            original = by_state.get(id(self._state))
        if original is None:
            raise ValueError(f"cannot pickle a {type(self).__name__} that is not predefined")
        return copyreg.__newobj__, (type(self), original), getattr(self, "__dict__", None) or None


def constant_named(str name):
    """Return the predefined handle of that name, which is how one is unpickled."""
    if name not in by_name:
        getattr(sys.modules["ucomm.MPI"], name)  # which loads the windows
    return by_name[name]


cdef object family_of(kind):
    """The nearest base class that has a null constant."""
    for base in kind.__mro__:
        if base in nulls:
            return base
    return Handle


cdef object error_class(family):
    """The error class for a bad handle of a family, such as ERR_COMM."""
    name = family.__name__
    return getattr(constants, ERROR_NAMES.get(name, f"ERR_{name.upper()}"), constants.ERR_ARG)
