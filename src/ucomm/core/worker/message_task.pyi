from typing import Any

from typing_extensions import TypeVar, disjoint_base

from ucomm.core.worker.request import Request

_Result_co = TypeVar("_Result_co", covariant=True, default=Any)

@disjoint_base
class StreamRequest(Request[_Result_co]): ...
