"""ucomm inside other systems. Each module is imported on demand, and needs its system installed."""
