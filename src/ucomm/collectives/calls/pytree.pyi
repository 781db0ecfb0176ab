from typing import final

@final
class Node: ...

@final
class TreeDef: ...
