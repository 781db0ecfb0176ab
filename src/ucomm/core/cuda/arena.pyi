from typing import final

@final
class StagingBuffer: ...
