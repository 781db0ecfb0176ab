"""mpi4py's API on ucomm's engine. ``docs/mpi4py.md`` lists the differences."""

from ucomm import collectives as _  # loads UCX, which the compiled modules need

# isort: split
from ucomm.MPI.constants import *
from ucomm.MPI.datatypes import *
from ucomm.MPI.datatypes import _typedict, _typedict_c, _typedict_f
from ucomm.MPI.errhandlers import (
    ERRHANDLER_NULL,
    ERRORS_ABORT,
    ERRORS_ARE_FATAL,
    ERRORS_RETURN,
    Errhandler,
)
from ucomm.MPI.errors import (
    Add_error_class,
    Add_error_code,
    Add_error_string,
    Exception,
    Get_error_class,
    Get_error_string,
    Remove_error_class,
    Remove_error_code,
    Remove_error_string,
)
from ucomm.MPI.groups import GROUP_EMPTY, GROUP_NULL, Group
from ucomm.MPI.info import INFO_ENV, INFO_NULL, Info
from ucomm.MPI.markers import (
    BOTTOM,
    BUFFER_AUTOMATIC,
    IN_PLACE,
    BottomType,
    BufferAutomaticType,
    InPlaceType,
)
from ucomm.MPI.memory import buffer
from ucomm.MPI.ops import (
    BAND,
    BOR,
    BXOR,
    LAND,
    LOR,
    LXOR,
    MAX,
    MAXLOC,
    MIN,
    MINLOC,
    NO_OP,
    OP_NULL,
    PROD,
    REPLACE,
    SUM,
    Op,
)
from ucomm.MPI.status import Status

memory = buffer
