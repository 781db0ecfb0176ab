# Nothing here is visible from Python; see remote_access.pxd.
