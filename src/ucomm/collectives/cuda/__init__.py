"""Collectives that stay on the GPUs: by CUDA IPC where ranks share one, and else over NCCL."""
