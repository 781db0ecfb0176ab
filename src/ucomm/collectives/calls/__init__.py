"""Turns the arguments of each collective call into a request, for both APIs."""
