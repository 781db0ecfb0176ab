from typing import final

from ucomm.collectives.collective import Collective

@final
class Vote(Collective): ...
