# Nothing here is visible from Python; see lifelines.pxd.
