from typing import final

from ucomm.collectives.collective import Exchange

@final
class Descriptions(Exchange): ...
