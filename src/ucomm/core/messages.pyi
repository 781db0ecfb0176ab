# Nothing here is visible from Python; see messages.pxd.
