# Nothing here is visible from Python; see connection.pxd.
