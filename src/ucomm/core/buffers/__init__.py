"""Turns a Python object into a view of its memory, and received bytes back into an object."""
