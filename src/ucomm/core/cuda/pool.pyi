# Nothing here is visible from Python; see pool.pxd.
