# Nothing here is visible from Python; see locking.pxd.
