# Nothing here is visible from Python; see mem_handles.pxd.
