# Nothing here is visible from Python; see ucx_cuda.pxd.
