import threading

import stand_in
from cuda.bindings import driver


class _Entered(threading.local):
    def __init__(self):
        self.devices = []


_entered = _Entered()


class Device:
    def __init__(self, device=None):
        self.id = stand_in.current_device() if device is None else int(device)

    def use(self):
        stand_in.set_device(self.id)
        return self

    def __enter__(self):
        _entered.devices.append(stand_in.current_device())
        return self.use()

    def __exit__(self, *_):
        stand_in.set_device(_entered.devices.pop())

    def __eq__(self, other):
        return self.id == other.id

    def synchronize(self):
        with stand_in.on_device(self.id):
            stand_in.call("cuCtxSynchronize")

    @property
    def mem_info(self):
        with stand_in.on_device(self.id):
            status, free, total = driver.cuMemGetInfo()
        if status != 0:
            raise RuntimeError(f"cuMemGetInfo: {status.name}")
        return free, total
