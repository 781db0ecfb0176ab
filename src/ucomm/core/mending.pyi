# Nothing here is visible from Python; see mending.pxd.
