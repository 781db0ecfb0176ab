from typing import Self, final

from ucomm.runtime.io.agreement import Ranks
from ucomm.runtime.io.data import Data
from ucomm.runtime.io.raw import RawFile
from ucomm.runtime.io.view import View

@final
class SharedFile:
    aggregators: int
    always_gathers: bool
    window_bytes: int
    def __new__(cls, ranks: Ranks, raw: RawFile, is_local: bool) -> Self: ...
    @property
    def ranks(self) -> Ranks: ...
    @property
    def raw(self) -> RawFile: ...
    @property
    def is_local(self) -> bool: ...
    def write(self, call: str, view: View, offset: int, data: Data) -> int: ...
    def read(self, call: str, view: View, offset: int, data: Data) -> int: ...
