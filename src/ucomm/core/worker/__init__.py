"""The Python objects around the engine: a rank's worker, and the requests that it waits for."""
