# Nothing here is visible from Python; see part_executor.pxd.
