from typing import final

from ucomm.collectives.tasks.request import Exchange

@final
class FacePair: ...

@final
class HaloPlan: ...

@final
class Halo(Exchange): ...
