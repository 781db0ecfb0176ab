from typing import final

from ucomm.collectives.tasks.request import Exchange

@final
class OperandGather(Exchange): ...
