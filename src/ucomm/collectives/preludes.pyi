# Nothing here is visible from Python; see preludes.pxd.
