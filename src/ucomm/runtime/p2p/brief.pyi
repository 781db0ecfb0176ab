# Nothing here is visible from Python; see brief.pxd.
