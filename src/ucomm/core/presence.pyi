# Nothing here is visible from Python; see presence.pxd.
