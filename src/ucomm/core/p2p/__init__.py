"""Point-to-point messages: matching, the eager and rendezvous protocols, and the progress loop."""
