# Nothing here is visible from Python; see echoes.pxd.
