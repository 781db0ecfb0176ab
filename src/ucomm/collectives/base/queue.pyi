# Nothing here is visible from Python; see queue.pxd.
