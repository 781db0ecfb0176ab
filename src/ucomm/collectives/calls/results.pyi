from typing import final

from ucomm.collectives.tasks.request import Exchange

@final
class Single(Exchange): ...

@final
class Listing(Exchange): ...

@final
class Rows(Exchange): ...
