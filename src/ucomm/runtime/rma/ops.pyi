from typing_extensions import disjoint_base

from ucomm.core.worker.request import Request

@disjoint_base
class RmaRequest(Request): ...
