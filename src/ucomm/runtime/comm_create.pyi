# Nothing here is visible from Python; see comm_create.pxd.
