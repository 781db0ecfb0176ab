"""Creates windows, and starts and synchronizes accesses to them, for both APIs."""
