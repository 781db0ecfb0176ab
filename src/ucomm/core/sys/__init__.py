"""The operating system as the engine uses it: atomics, lists, threads, sockets, shared memory."""
