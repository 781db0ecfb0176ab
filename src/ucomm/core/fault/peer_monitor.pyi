# Nothing here is visible from Python; see peer_monitor.pxd.
