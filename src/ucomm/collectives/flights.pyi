# Nothing here is visible from Python; see flights.pxd.
