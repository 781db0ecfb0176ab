from torch import Tensor


class Parameter(Tensor):
    def __init__(self, data, requires_grad=True):
        vars(self).update(vars(data), requires_grad=requires_grad)

    def _viewing(self, view):
        tensor = super()._viewing(view)
        tensor.__class__ = Tensor
        return tensor
