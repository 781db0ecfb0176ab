# Nothing here is visible from Python; see reduce.pxd.
