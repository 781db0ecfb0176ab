# Nothing here is visible from Python; see move.pxd.
