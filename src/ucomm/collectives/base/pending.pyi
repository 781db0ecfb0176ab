# Nothing here is visible from Python; see pending.pxd.
