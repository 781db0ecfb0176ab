# Nothing here is visible from Python; see store_events.pxd.
