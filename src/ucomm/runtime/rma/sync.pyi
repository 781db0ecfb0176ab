from typing import final

from ucomm.core.worker.request import Request

@final
class Flushed(Request): ...

@final
class Granted(Request): ...
