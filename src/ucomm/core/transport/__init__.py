"""Moves bytes to a peer, in order, through rings or UCX. Also holds the engine's state."""
