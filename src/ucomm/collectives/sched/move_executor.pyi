# Nothing here is visible from Python; see move_executor.pxd.
