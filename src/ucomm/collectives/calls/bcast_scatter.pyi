# Nothing here is visible from Python; see bcast_scatter.pxd.
