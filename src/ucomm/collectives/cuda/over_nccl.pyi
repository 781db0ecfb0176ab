# Nothing here is visible from Python; see over_nccl.pxd.
