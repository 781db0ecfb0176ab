# Nothing here is visible from Python; see array_args.pxd.
