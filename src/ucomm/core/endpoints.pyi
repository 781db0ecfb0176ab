# Nothing here is visible from Python; see endpoints.pxd.
