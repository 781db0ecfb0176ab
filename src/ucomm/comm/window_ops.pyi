from typing import final

from ucomm.runtime.rma.ops import NoteRequest

@final
class WindowAccess(NoteRequest): ...
