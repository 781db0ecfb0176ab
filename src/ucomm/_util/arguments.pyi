# Nothing here is visible from Python; see arguments.pxd.
