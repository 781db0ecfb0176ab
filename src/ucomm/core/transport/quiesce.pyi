# Nothing here is visible from Python; see quiesce.pxd.
