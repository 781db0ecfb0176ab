from typing import final

@final
class Operands: ...
