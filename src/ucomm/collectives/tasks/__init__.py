"""A team of ranks, and the requests that run one collective on it."""
