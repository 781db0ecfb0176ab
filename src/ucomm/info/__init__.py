"""What ``ucomm info`` prints."""
