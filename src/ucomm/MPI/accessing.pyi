from typing import final

from ucomm.comm.accesses import NoteRequest

@final
class Accessing(NoteRequest): ...
