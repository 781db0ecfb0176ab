# Nothing here is visible from Python; see copies.pxd.
