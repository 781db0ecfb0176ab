# Nothing here is visible from Python; see segment.pxd.
