def to_dlpack(tensor):
    if tensor.is_cuda:
        return tensor._capsule(-1, versioned=False)
    return tensor._view.__dlpack__()
