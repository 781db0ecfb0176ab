"""The requests of sends, receives and probes, for both APIs."""
