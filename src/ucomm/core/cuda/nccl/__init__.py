"""NCCL, loaded if it is installed."""
