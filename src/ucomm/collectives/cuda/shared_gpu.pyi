# Nothing here is visible from Python; see shared_gpu.pxd.
