"""What ucomm knows of each array library. None is imported unless the program has done so."""
