# Nothing here is visible from Python; see descriptors.pxd.
