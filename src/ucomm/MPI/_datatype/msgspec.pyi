# Nothing here is visible from Python; see lock.pxd.
