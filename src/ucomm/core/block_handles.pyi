# Nothing here is visible from Python; see block_handles.pxd.
