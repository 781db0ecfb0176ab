# Nothing here is visible from Python; see device_sync.pxd.
