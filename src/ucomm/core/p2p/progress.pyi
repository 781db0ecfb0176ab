# Nothing here is visible from Python; see progress.pxd.
