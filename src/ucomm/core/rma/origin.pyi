# Nothing here is visible from Python; see accessing.pxd.
