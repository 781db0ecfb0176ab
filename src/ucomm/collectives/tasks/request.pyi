from typing import final

from typing_extensions import disjoint_base

from ucomm.core.worker.request import Request

@disjoint_base
class Collective(Request): ...

@final
class Reduction(Collective): ...

@disjoint_base
class Exchange(Collective): ...

@final
class Displacements: ...
