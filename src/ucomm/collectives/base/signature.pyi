KIND_NAMES: tuple[str, ...]
