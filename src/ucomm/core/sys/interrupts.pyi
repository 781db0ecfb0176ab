# Nothing here is visible from Python; see interrupts.pxd.
