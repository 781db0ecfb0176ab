"""Dynamic process management: spawning jobs, and connecting to them."""
