# Nothing here is visible from Python; see reduce_executor.pxd.
