# Nothing here is visible from Python; see watchdog.pxd.
