# Nothing here is visible from Python; see span_executor.pxd.
