"""Collectives that keep their data on the GPUs: by CUDA IPC if ranks share one, else over NCCL.

``call`` has the request, and the steps that it goes through.
"""
