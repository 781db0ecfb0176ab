# Nothing here is visible from Python; see segments.pxd.
