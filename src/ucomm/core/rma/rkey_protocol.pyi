# Nothing here is visible from Python; see rkey_protocol.pxd.
