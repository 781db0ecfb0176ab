# Nothing here is visible from Python; see streams.pxd.
