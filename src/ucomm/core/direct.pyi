from typing import final

from ucomm.core.request import Request

@final
class GuardTaken(Request): ...
