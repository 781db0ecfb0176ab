# Nothing here is visible from Python; see target.pxd.
