"""One-sided access to a peer's memory, for windows and remote keys."""
