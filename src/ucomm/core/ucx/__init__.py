"""The UCX library: finding, loading and configuring it, and the declarations of its API."""
