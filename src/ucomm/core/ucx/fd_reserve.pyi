# Nothing here is visible from Python; see fd_reserve.pxd.
