from typing import final

from ucomm.collectives.calls.results import ArrayExchange

@final
class StackResult(ArrayExchange): ...
