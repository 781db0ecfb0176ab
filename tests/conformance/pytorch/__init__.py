"""Runs PyTorch's own distributed tests on the ucomm backend and on Gloo."""
