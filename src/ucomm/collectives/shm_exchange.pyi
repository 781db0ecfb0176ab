# Nothing here is visible from Python; see shm_exchange.pxd.
