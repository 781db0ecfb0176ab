# Nothing here is visible from Python; see deriving.pxd.
