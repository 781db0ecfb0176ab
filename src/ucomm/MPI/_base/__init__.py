"""What all of MPI's objects share: handles, constants, errors, attributes and hints."""
