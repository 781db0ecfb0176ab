# Nothing here is visible from Python; see msgspec.pxd.
