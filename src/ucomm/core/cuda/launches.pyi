# Nothing here is visible from Python; see launches.pxd.
