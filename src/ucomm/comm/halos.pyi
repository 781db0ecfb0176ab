from typing import final

from ucomm.collectives.collective import Exchange

@final
class FacePair: ...

@final
class HaloPlan: ...

@final
class Halo(Exchange): ...
