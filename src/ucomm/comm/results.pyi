from typing import final

from ucomm.collectives.collective import Exchange

@final
class Single(Exchange): ...

@final
class Listing(Exchange): ...

@final
class Rows(Exchange): ...
