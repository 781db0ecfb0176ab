"""Moves bytes to a peer, in order, over UCX. Also holds the engine's state and its wire format."""
