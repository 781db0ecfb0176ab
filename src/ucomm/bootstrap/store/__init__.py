"""The key-value store at which the ranks of a job find each other: client, server and protocol."""
