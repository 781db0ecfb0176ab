"""MPI's datatypes, and the buffer arguments that are described with them."""
