modes = []


class TorchDispatchMode:
    def __enter__(self):
        modes.append(self)
        return self

    def __exit__(self, *error):
        modes.pop()
