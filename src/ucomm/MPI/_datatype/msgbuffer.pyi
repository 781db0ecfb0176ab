from typing import final

NUMBER_CODES: str

@final
class MessageOwner: ...
