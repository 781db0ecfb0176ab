# Nothing here is visible from Python; see alltoall.pxd.
