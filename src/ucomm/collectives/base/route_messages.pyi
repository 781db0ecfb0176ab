# Nothing here is visible from Python; see route_messages.pxd.
