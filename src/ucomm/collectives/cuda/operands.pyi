from typing import final

@final
class StagingBuffer: ...

@final
class Operands: ...
