"""MPI's point-to-point calls, requests and statuses."""
