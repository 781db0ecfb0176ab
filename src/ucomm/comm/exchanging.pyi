# Nothing here is visible from Python; see exchanging.pxd.
