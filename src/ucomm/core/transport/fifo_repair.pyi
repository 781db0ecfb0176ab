# Nothing here is visible from Python; see fifo_repair.pxd.
