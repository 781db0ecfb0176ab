"""Detects that a peer or the store has failed, and shuts an engine down."""
