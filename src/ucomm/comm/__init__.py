"""The communicator and the ways to get one."""
