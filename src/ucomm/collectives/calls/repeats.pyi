from typing import Never, final

@final
class Call: ...

@final
class Repeats:
    def __init__(self, *args: Never, **kwargs: Never) -> None: ...
