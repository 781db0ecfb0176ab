"""Collectives among the ranks of one host, on shared memory."""
