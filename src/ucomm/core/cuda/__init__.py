"""Device arrays, through the CUDA driver API. Nothing here is imported until one turns up."""
