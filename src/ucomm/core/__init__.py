"""The UCX worker, messages, requests, buffers, layouts and reduction kernels."""
