from typing import final

@final
class Displacements: ...
