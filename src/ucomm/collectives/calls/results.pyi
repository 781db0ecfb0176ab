from typing import final

from typing_extensions import disjoint_base

from ucomm.collectives.tasks.request import Exchange

@disjoint_base
class ArrayExchange(Exchange): ...

@final
class OneResult(ArrayExchange): ...

@final
class ListResult(ArrayExchange): ...

@final
class ConcatResult(ArrayExchange): ...
