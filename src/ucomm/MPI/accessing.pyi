# Nothing here is visible from Python; see serving.pxd.
