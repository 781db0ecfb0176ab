"""What all collectives share: the queue of a communicator, signatures, and pending messages."""
