# Nothing here is visible from Python; see endpoint.pxd.
