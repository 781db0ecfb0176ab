# Nothing here is visible from Python; see ballots.pxd.
