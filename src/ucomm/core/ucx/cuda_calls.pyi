# Nothing here is visible from Python; see cuda_calls.pxd.
