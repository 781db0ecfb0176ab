# Nothing here is visible from Python; see origin.pxd.
