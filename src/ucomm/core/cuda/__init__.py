"""The CUDA back end: device arrays, through the driver API.

Nothing here is imported until the first device array turns up, so a job without one needs no CUDA.
"""
