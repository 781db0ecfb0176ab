from typing import final

from ucomm.collectives.tasks.request import Collective

@final
class RouteAgreement(Collective): ...
